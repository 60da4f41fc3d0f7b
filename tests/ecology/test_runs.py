"""The ecology in the lab: learners that come and go, its tables, resuming, searching and showing."""

import json

import imageio.v2 as imageio
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab.agent.algorithm.acktr import ACKTR
from slm_lab.agent.composite.batching import Batcher
from slm_lab.agent.composite.initial_state import InitialState
from slm_lab.cli.main import app
from slm_lab.compute.compiler import Compiler
from slm_lab.env.ecology.env import EcologyEnv
from slm_lab.spec.settings import with_defaults
from slm_lab.workers.executor import InProcess
from tests.resuming import finished, outcome, stop_at
from tests.support import advance, algorithm_of, blocks, play, session_of, write_spec

BUSY = {"width": 4, "height": 4, "num_agents": 6, "sight_len": 1, "mating_cooldown_len": 3, "food_size_mean": 0.05}
BUSY |= {"aging_rate": 0.01, "aging_type": "quadratic", "policy_score_mating_threshold": 9, "policy_score_frequency": 2}
STARVING = {"num_agents": 3, "aging_rate": 0.125, "food_size_mean": 0}
TINY = {"algorithm": {"time_horizon": 8, "training_epoch": 1}, "net": {"hid_layers": [4]}}
CONV = {"type": "ConvNet", "precision": "float32", "conv_hid_layers": [[4, 3, 1, 1, 1]], "fc_hid_layers": [16]}
RNN = {"type": "RecurrentNet", "fc_hid_layers": [], "rnn_hidden_size": 16, "seq_len": 2}


def ecology(algorithm="Random", frames=40, agent=None, meta=None, **rules):
    agent = {"share_weights": False} | (agent or {})
    return blocks(algorithm, frames=frames, agent=agent, meta=meta) | {
        "env": {"kind": "ecology", "max_frame": frames, **rules}
    }


def table(run, name):
    return pd.read_csv(run / "t0" / "s0" / f"{name}.csv")


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(autouse=True)
def _body_by_body(request, monkeypatch):
    """Tracing a batched update takes longer than these runs. A test that needs one asks for `batched`."""
    if "batched" not in request.fixturenames:
        monkeypatch.setattr(Batcher, "_new_step", lambda *_: None)


@pytest.fixture
def batched():
    """Turns `_body_by_body` off."""


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a few births need new groups."""
    monkeypatch.setattr("slm_lab.env.ecology.settings._BLOCK", (6, 6))


@pytest.mark.parametrize(
    ("name", "algorithm", "net"),
    [
        ("PPO", {"time_horizon": 32, "clip_eps_spec": 0.5}, RNN),
        ("ActorCritic", {"training_frequency": 16}, {}),
        ("ACKTR", {"training_frequency": 16, "kl_clip": 0.05}, CONV),
    ],
)
def test_each_creature_learns_its_own_reward(name, algorithm, net):
    agent = {"algorithm": algorithm | {"gamma": 0, "normalize_advantages": True, "entropy_coef_spec": 0.2}, "net": net}
    session = session_of(ecology(name, agent=agent, num_agents=2, sight_len=1, ema_alpha=0.5))
    session.begin()
    world = session.driver.habitat.world
    world.genomes[:] = np.eye(21)[[3, 14]]
    advance(session, 1)
    assert world.policy_score == pytest.approx(np.log(20), abs=0.05)
    advance(session, 600)
    assert world.policy_score < 0.2 and world.creatures["mature"].all()


def test_a_life_learns_from_exactly_its_own_steps_with_its_death(monkeypatch, small_blocks):
    learned, sample = {}, slm_lab.Learner.sample

    def noting(learner):
        rollout = sample(learner)
        life = learner.context.groups[0].rows.life[learner.context.body]
        learned.setdefault(life, []).extend(zip(*(rollout[key].tolist() for key in keys), strict=True))
        assert (learner.updates == 0) == (len(learned[life]) == len(rollout["row"]))
        return rollout

    keys, lived, dead = ("state", "action", "reward", "terminated"), {}, set()
    monkeypatch.setattr(slm_lab.Learner, "sample", noting)
    session = session_of(ecology("PPO", agent=TINY, **BUSY))
    session.begin()
    world = session.driver.habitat.world
    for _ in range(60):
        acting, seen = world.living, world.windows.copy()
        session.loop.tick()
        for slot, own in zip(acting, world.creatures[acting], strict=True):
            step = seen[slot].tolist(), [own["action"]], own["reward"], slot in world.died
            lived.setdefault(own["life"], []).append(step)
            dead |= {own["life"]} if step[-1] else set()
    assert len(dead) > 12 and len(session.aeb_space.groups) == 3
    assert all(learned[life] == lived[life] for life in dead)


def test_children_that_die_at_birth_have_a_life_but_no_body(tmp_path, no_report):
    rules = BUSY | {"width": 12, "num_agents": 32, "aging_type": "linear", "aging_rate": 0.5, "food_size_mean": 0}
    session_of(ecology("PPO", agent=TINY, **rules | {"mating_cooldown_len": 0}), tmp_path).run()
    children = table(tmp_path, "lives").query("generation > 0")
    assert len(children) and (children.birth == children.death).all()
    assert table(tmp_path, "episodes").life.sort_values().tolist() == list(range(32))


def starts_of(spec, frames):
    """The weights with which each life first acted. Its optimiser must have been blank then."""
    session, starts = session_of(spec), {}
    session.begin()
    for _ in range(frames):
        session.loop.tick()
        world, group = session.driver.habitat.world, session.aeb_space.groups[0]
        for slot in world.living[world.creatures["birth"][world.living] == world.frame - 1]:
            member = algorithm_of(session).learner_of(group, slot)[1]
            assert not any(
                member.trainer.steps.arrays[f"optimizers.0.{name}"].any() for name in ("count", "moment0", "moment1")
            )
            starts[world.creatures["life"][slot]] = member.trainer.steps.arrays["optimizers.0.weights.flat"].tobytes()
    return starts, session


def test_a_newborn_gets_new_weights_or_one_of_a_pool_and_a_recycled_learner_is_as_good_as_new(monkeypatch):
    fresh, _ = starts_of(ecology("PPO", agent=TINY, **BUSY), 40)
    assert len(set(fresh.values())) == len(fresh) > 12
    scaled = {
        "algorithm": {"normalize_v_targets": True},
        "net": {"lr_scheduler_spec": {"name": "LinearByAge", "age": 30}},
    }
    spec = ecology("PPO", agent=with_defaults(TINY, scaled) | {"init_pool": 3}, normalize_obs=True, **BUSY)
    pooled, recycling = starts_of(spec, 60)
    assert len(set(pooled.values())) == len(algorithm_of(recycling)._initial_states) == 3
    monkeypatch.setattr(InitialState, "renew", lambda *_: False)
    np.testing.assert_equal(starts_of(spec, 60)[1].weights(), recycling.weights())


def test_the_learning_rate_follows_each_creatures_age(monkeypatch):
    rates, learn = [], ACKTR.learn

    def noting(learner):
        rates.append((learner.progress.transitions, learner.optimizers[0].lr.item()))
        learn(learner)

    monkeypatch.setattr(ACKTR, "learn", noting)
    net = {"hid_layers": [4], "lr_scheduler_spec": {"name": "LinearByAge", "age": 16, "min_lr": 0.05}}
    play(ecology("ACKTR", agent={"net": net}, **BUSY))
    ages, found = np.transpose(rates)
    assert found == pytest.approx(np.maximum(0.25 * (1 - ages / 16), 0.05)) and len(set(found)) > 3


def test_a_birth_asks_for_no_step_that_the_founders_did_not(batched, monkeypatch, small_blocks):
    asked = []

    def load(compiler, name, functional):
        asked.append(functional.digest)
        return lambda given: functional(*given)

    monkeypatch.setattr(Compiler, "load", load)
    monkeypatch.setattr("slm_lab.experiment.assembly.resolve.has_cpp_compiler", lambda: True)
    rules = BUSY | {"mating_cooldown_len": 9, "aging_rate": 0.004}
    session = play(ecology("PPO", agent=TINY, meta={"compile": True}, **rules), 8)
    founders = set(asked)
    assert session.driver.habitat.world.lives == 6 and len(founders) == 3
    advance(session, 60)
    assert set(asked) == founders and len(session.aeb_space.groups) > 1 and session.driver.habitat.world.lifetime > 0


def test_the_tables_agree_with_each_other(tmp_path, no_report, small_blocks):
    spec = ecology(frames=45, meta={"eval_frequency": 20}, trace=True, census_frequency=10, mut_p=0, **BUSY)
    [entry] = session_of(spec, tmp_path).run()["sessions"]
    lives, genomes = (table(tmp_path, name).set_index("life").sort_index() for name in ("lives", "genomes"))
    population, trace = table(tmp_path, "population").set_index("frame"), table(tmp_path, "trace")
    assert lives.index.tolist() == genomes.index.tolist() == list(range(entry["lives"]))
    assert lives.death.isna().sum() == entry["population"] and not entry["extinct"]

    parents = lives.parents.dropna().str.split(expand=True).astype(int)
    assert parents.stack().value_counts().reindex(lives.index, fill_value=0).tolist() == lives.children.tolist()
    for child, (first, second) in parents.iterrows():
        assert ((genomes.loc[child] == genomes.loc[first]) | (genomes.loc[child] == genomes.loc[second])).all()
    acted = trace[trace.action >= 0]
    assert acted.reward.tolist() == genomes.to_numpy()[acted.life, acted.action].tolist()
    assert trace.groupby("life").reward.sum().tolist() == pytest.approx(lives.total_reward.tolist())

    assert population.index.tolist() == [1, 10, 20, 30, 40, 45]
    living = trace[trace.x >= 0].join(lives.eat_preference, on="life").groupby("frame")
    assert population.population.tolist() == living.size()[population.index].tolist()
    assert population.eat_preference.tolist() == pytest.approx(living.eat_preference.mean()[population.index].tolist())
    eats = np.arange(20) % 4 < 2
    assert lives.eat_preference.tolist() == pytest.approx((genomes.iloc[:, :20] @ (eats - 0.5) / 5).tolist())
    scores = table(tmp_path, "eval")
    assert scores.frame.unique().tolist() == [20, 40, 45]
    last = scores.query("frame == 45").dropna(subset="policy_score")
    assert np.average(last.policy_score, weights=last.age) == pytest.approx(entry["policy_score"])
    assert entry["policy_score"] == population.policy_score[45] == pytest.approx(np.log(20), abs=0.7)


def test_extinction_ends_the_run_at_once_with_no_score(tmp_path):
    run = tmp_path / "run"
    done = cli(write_spec(tmp_path, ecology("PPO", 1000, agent=TINY, **STARVING)), "mine", "train", "--out", run)
    assert done.exit_code == 0 and "Extinct after 3 lives" in done.output
    summary = json.loads((run / "summary.json").read_text())
    [entry] = summary["sessions"]
    assert (summary["status"], entry["frames"], entry["extinct"]) == ("finished", 8, True)
    assert {entry["score"], entry["policy_score"], *(body["policy_score"] for body in entry["bodies"])} == {None}
    last = table(run, "population").iloc[-1]
    assert (last.frame, last.population) == (8, 0) and np.isnan(last.policy_score)
    assert "Extinction: the population died out" in (run / "report.html").read_text()
    assert {"population.png", "preferences.png", "rewards.png"} <= {path.name for path in (run / "graph").iterdir()}
    assert "founders" in cli(f"enjoy@{run}", "--video", tmp_path / "again.gif").output


@pytest.mark.parametrize("agent", [TINY | {"net": RNN}, with_defaults(TINY, {"init_pool": 2})], ids=["fresh", "pool"])
def test_a_stopped_run_resumes_exactly(agent, batched, tmp_path, monkeypatch, no_report, small_blocks):
    by_age = {"net": {"lr_scheduler_spec": {"name": "LinearByAge", "age": 30}}}
    meta = {"eval_frequency": 10, "log_frequency": 7, "checkpoint_frequency": 17}
    rules = BUSY | {
        "adaptive_food": True,
        "initial_food_regen_prob": 0.8,
        "reward_inputs": ["obs", "actions", "health"],
    }
    spec = ecology("PPO", 45, with_defaults(agent, by_age), meta, trace=True, census_frequency=4, **rules)
    expected, run = finished(spec, tmp_path / "whole"), tmp_path / "run"
    assert len(expected["sessions"][0]["bodies"]) > 6
    stop_at(23, session_of(with_defaults(spec, {"env": {"max_frame": 30}}), run).run, monkeypatch, ValueError("crash"))
    stop_at(26, slm_lab.Trial.resume(run, {"env.max_frame": 45}).run, monkeypatch)
    assert table(run, "lives").death.isna().any()
    slm_lab.Trial.resume(run).run()
    assert outcome(run) == expected


def test_a_search_minimises_the_score_prunes_on_it_and_never_prefers_extinction(tmp_path, monkeypatch, no_report):
    from slm_lab.experiment.runs.runner import Runner
    from slm_lab.experiment.runs.search.experiment import Experiment

    monkeypatch.setattr("slm_lab.experiment.runs.search.experiment.make_executor", lambda *_, **__: InProcess(Runner))
    meta = {"eval_frequency": 10, "leaders": 0, "pruner": {"name": "median", "startup_trials": 1}}
    # Random play is the closer to a creature's optimum, the higher the temperature.
    grid = {"env.greedy_temperature__grid_search": [1, 0.01, 10], "env.aging_rate__grid_search": [0, 0.5]}
    spec = slm_lab.Spec.parse(ecology(meta=meta, food_size_mean=0) | {"search": grid})
    search = Experiment(spec, tmp_path).run()["search"]
    assert (search["objective"], search["direction"]) == ("policy_score", "minimize")
    assert search["best_parameters"] == {"env.greedy_temperature": 10, "env.aging_rate": 0}
    trials = pd.read_csv(tmp_path / "trials.csv").set_index(["env.aging_rate", "env.greedy_temperature"])
    assert trials.state[0, 0.01] == "pruned"
    assert set(trials.error[0.5]) == {"the population died out at frame 2"}


def test_a_winner_that_dies_out_on_fresh_seeds_is_not_confirmed(tmp_path, monkeypatch, no_report):
    from slm_lab.experiment.runs.runner import Runner

    monkeypatch.setattr("slm_lab.experiment.runs.search.experiment.make_executor", lambda *_, **__: InProcess(Runner))
    begin, seeds = EcologyEnv._begin, []

    def harsher_after_the_first_seed(env, *arguments):
        begin(env, *arguments)
        seeds.append(env.purpose.seed)
        if seeds[-1] != seeds[0]:
            env.world.creatures["health"] = 0.01

    monkeypatch.setattr(EcologyEnv, "_begin", harsher_after_the_first_seed)
    spec = ecology(meta={"leaders": 1, "leader_sessions": 2}, food_size_mean=0, aging_rate=0.005)
    done = cli(
        write_spec(tmp_path, spec | {"search": {"env.mut_p__grid_search": [0]}}),
        "mine",
        "search",
        "--out",
        tmp_path / "run",
    )
    assert done.exit_code == 0 and "(unconfirmed)" in done.output


def test_dev_and_enjoy_show_the_grid_and_change_nothing(tmp_path, monkeypatch, no_report):
    monkeypatch.setattr("slm_lab.experiment.session.drivers.world.VISIT_FRAMES", 3)
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    run, file = tmp_path / "run", write_spec(tmp_path, ecology(frames=5, width=2, height=1, num_agents=2))
    assert "b b\nframe 1: 2 creatures" in cli(file, "mine", "dev", "--out", run).output
    before = outcome(run)
    assert "b b\nframe 5: 2 creatures" in cli(f"enjoy@{run}").output
    assert [imageio.imread(run / name).shape[:2] for name in ("dev.gif", "enjoy.gif")] == [(240, 480)] * 2
    assert "policy score 2.996" in cli(f"eval@{run}").output
    assert cli(f"enjoy@{run}", "--set", "env.width=3").exit_code == cli(f"eval@{run}", "--seed", 1).exit_code == 2
    monkeypatch.setenv("DISPLAY", "none")  # the tests' video driver opens no window
    assert cli(f"enjoy@{run}").exit_code == 0 and not (run / "enjoy_2.gif").exists()
    assert outcome(run) == before


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"env": {"num_agents": 101}}, "env.num_agents: 101 creatures do not fit on 10×10 cells"),
        ({"env": {"kwargs": {"width": 2, "height": 2}}}, "env.num_agents: 5 creatures do not fit"),
        ({"env": {"sigt_len": 1}}, 'Did you mean "sight_len"'),
        ({"env": {"num_envs": 2}}, "env.num_envs: a session has one world"),
        ({"env": [{"kind": "ecology", "max_frame": 1}] * 2}, "only environment"),
        ({"body": {"num": 3}}, "body.num: each creature is a body"),
        ({"meta": {"stop_return": 1, "eval_frequency": 5}}, "meta.stop_return: an ecology plays no evaluation"),
        ({"agent": {"share_weights": True}}, "agent.share_weights: each creature learns alone"),
        ({"agent": {"share_weights": True, "init_pool": 2}}, "agent.init_pool: needs"),
        ({"agent": {"algorithm": {"name": "DQN"}}}, "agent.algorithm: a creature needs action probabilities"),
        ({"agent": {"memory": {"name": "OnPolicyReplay"}}}, "agent.memory: a creature's only episode ends"),
        ({"agent": {"algorithm": {"centralized_critic": True}}}, "no centralized_critic"),
    ],
)
def test_what_cannot_work_is_refused_at_check(change, problem, tmp_path):
    done = cli(write_spec(tmp_path, with_defaults(ecology("PPO"), change)), "mine", "check")
    assert done.exit_code == 2 and problem in done.output
