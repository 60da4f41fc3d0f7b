"""Value decomposition, and teams in a Gymnasium environment."""

import numpy as np
import pytest
import torch

import slm_lab
from slm_lab.agent.algorithm.qmix import MonotonicMixer
from tests.resuming import finished, outcome, stop_at
from tests.rivalry.test_games import GAMES, TICTACTOE, entry_of, spec_of
from tests.support import QUICK, blocks, play, session_of

pytestmark = pytest.mark.usefixtures("no_report")


def team_spec(algorithm, name, frames, keys=None, net=None):
    quick = QUICK["DQN"]
    agent = quick | {"algorithm": quick["algorithm"] | (keys or {}), "net": net or quick["net"]}
    return spec_of(algorithm, name, frames, agent=agent, num_envs=2)


@pytest.mark.parametrize(("algorithm", "score"), [("QMIX", 8), ("VDN", 7)])
def test_the_two_step_game_as_in_the_paper(algorithm, score, tmp_path):
    """With even exploration, a sum undervalues the game that needs both."""
    assert entry_of(team_spec(algorithm, "TwoStep", 2000, {"explore_var_spec": 1}), tmp_path)["score"] == score
    assert slm_lab.load_policy(tmp_path, body="left").act(0) == score - 7


def test_joint_transitions_span_steps_and_seats_that_leave():
    memory = play(team_spec("VDN", "Leaving", 12, {"gamma": 0.5, "num_step_returns": 2})).algorithms[0].memory
    batch = {name: column.reshape(-1, 2, *column.shape[1:]) for name, column in memory.sample().items()}
    found = {
        tuple(np.concatenate([batch[key][row] for key in ("reward", "present", "next_present", "discount")]))
        for row in range(32)
    }
    assert found == {
        (60, 10, 1, 1, 1, 0, 0.25, 0.25),
        (600, 0, 1, 0, 0, 0, 0.25, 0.25),
        (1000, 0, 1, 0, 0, 0, 0.5, 0.5),
    }
    assert batch["mask"][~batch["present"]].all()


def test_the_loss_worked_out_by_hand():
    algorithm = play(team_spec("VDN", "Leaving", 12)).algorithms[0]
    for net, values in ((algorithm.team, [9.0, 2.0]), (algorithm.target, [7.0, 3.0])):
        head = next(module.head for module in net.modules() if hasattr(module, "head") and hasattr(module, "net"))
        head.weight.data.zero_(), head.bias.data.copy_(torch.tensor(values))
    states = torch.zeros(4, algorithm.context.states.width)
    batch = {"state": states, "next_state": states, "next_mask": torch.tensor([[False, True]] * 4)}
    batch |= {"action": torch.tensor([[0], [1], [1], [0]]), "present": torch.tensor([True, True, True, False])}
    batch |= {"next_present": torch.tensor([True, False, False, False]), "discount": torch.full((4,), 0.5)}
    loss = algorithm.update(batch | {"reward": torch.tensor([4.0, 2.0, 10.0, 0.0])})["loss"]
    assert loss.item() == pytest.approx(((9 + 2 - (3 + 0.5 * 3)) ** 2 + (2 - 5) ** 2) / 2)


def test_a_mixer_never_falls_as_a_seat_rises():
    torch.manual_seed(0)
    q = torch.randn(500, 3, requires_grad=True)
    MonotonicMixer(3, 5, 8)(q, torch.randn(500, 5)).sum().backward()
    assert (q.grad >= 0).all() and (q.grad > 0).any()


def test_by_default_the_mixer_stays_bounded_in_a_state_far_from_those_that_it_knows():
    spec = spec_of("QMIX", "TwoStep", 2000, meta={"defaults": "tuned"})
    algorithm = session_of(spec).algorithms[0]
    states = torch.randn(500, 2 * algorithm.context.states.width, generator=torch.Generator().manual_seed(0))
    near, far = (algorithm.team.mixer(torch.ones(500, 2), scale * states).abs().max() for scale in (1, 1000))
    assert far < 2 * near


@pytest.mark.parametrize("net", [None, {"type": "RecurrentNet", "seq_len": 2, "rnn_hidden_size": 8}])
def test_qmix_resumes_exactly(net, tmp_path, monkeypatch):
    spec = team_spec("QMIX", "Leaving", 240, {"num_step_returns": 2}, net)
    spec["agent"]["memory"] = {"batch_size": 8, "max_size": 50}
    stop_at(71, session_of(spec, tmp_path / "run").run, monkeypatch)
    assert slm_lab.Trial.resume(tmp_path / "run").run()["sessions"][0]["updates"] > 20
    assert outcome(tmp_path / "run") == finished(spec, tmp_path / "whole")


def test_what_is_no_team_is_refused():
    for spec, need in [
        (spec_of("QMIX", TICTACTOE, 9), "all act at once"),
        (blocks("VDN", "CartPole-v1"), "PettingZoo game"),
    ]:
        with pytest.raises(slm_lab.SpecError, match=need):
            session_of(spec)


def test_a_team_in_a_gymnasium_environment_gets_a_seat_for_each_member(tmp_path):
    spec = blocks("MAPPO", f"{GAMES}:Pair", 600, isolation="auto")
    bodies = entry_of(spec, tmp_path)["bodies"]
    assert {body["seat"]: body["eval_return"] for body in bodies} == {"agent_0": 1, "agent_1": 2}
    spec["env"]["max_frame"] = 700
    assert slm_lab.Trial.resume(tmp_path, spec=slm_lab.make_spec(spec)).run()["sessions"][0]["frames"] == 700


@pytest.mark.parametrize(("run_format", "copies"), [(2, 4), (3, 16)])
def test_a_run_of_format_2_keeps_the_defaults_that_it_had(run_format, copies):
    env = {"kind": "pettingzoo", "name": "tests.rivalry.games:TwoStep", "max_frame": 100_000, "isolation": "none"}
    meta = {"format": run_format, "compile": False, "workers": 1}
    session = session_of({"agent": {"algorithm": {"name": "QMIX"}}, "env": env, "meta": meta})
    session.close()
    assert (session.spec.env[0].num_envs, session.spec.agent[0].algorithm.mixer_norm) == (copies, run_format == 3)
