import pytest

import slm_lab
from tests.support import algorithm_of, blocks, play, session_of

SEARCH = {"agent.algorithm.gamma__uniform": [0.9, 1]}
ROLES = {"actor_optim_spec": {"name": "RMSprop", "lr": 0.1}, "critic_optim_spec": {"name": "Adam", "lr": 0.2}}


def spec_with(algorithm, net=None, **more):
    agent = {"name": "label", "algorithm": algorithm, **({"net": net} if net else {}), **more.pop("agent", {})}
    return {"agent": [agent], "env": [{"name": "CartPole-v1", "max_frame": 1e3, "max_t": None}], **more}


@pytest.mark.parametrize(
    ("net", "optimizers"),
    [
        ({"use_same_optim": False}, [("RMSprop", 0.1), ("Adam", 0.2)]),
        ({"use_same_optim": True}, [("RMSprop", 0.1)]),
        ({"use_same_optim": False, "shared": True}, [("RMSprop", 0.1)]),
    ],
)
def test_prefixed_keys_go_to_their_nets(net, optimizers, caplog):
    algorithm = algorithm_of(session_of(spec_with({"name": "ActorCritic"}, ROLES | net)))
    assert [(own.settings.name, own.settings.lr) for own in algorithm.optimizers] == optimizers
    assert ("agent.net.critic_optim_spec" in caplog.text) == (len(optimizers) == 1)


def test_plumbing_is_listed_and_a_missing_gpu_is_a_notice(caplog, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    algorithm = {"name": "PPO", "action_pdtype": "default", "explore_var_spec": None}
    session_of(
        spec_with(
            algorithm, {"gpu": True, "polyak_coef": 0.5}, meta={"distributed": False, "num_gpus": 4}, search=SEARCH
        )
    )
    listed = "meta.distributed, meta.num_gpus, agent.algorithm.action_pdtype, agent.algorithm.explore_var_spec"
    assert f"no effect here: {listed}, search, agent.net.polyak_coef." in caplog.text
    assert "runs on the CPU: torch finds no GPU" in caplog.text


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        (
            spec_with({"name": "PPO"}, meta={"distributed": "synced"}),
            "no asynchronous training.*meta.distributed=false",
        ),
        (spec_with({"name": "DQN"}, {"update_type": "polyak", "polyak_coef": 0}), "polyak_coef: 0 would freeze"),
        (
            spec_with({"name": "DQN"}, {"optim_spec": {"name": "Lookahead", "optimizer": "RAdam"}}),
            'no Lookahead.*"RAdam"',
        ),
        (spec_with({"name": "DQN"}, {"optim_spec": {"name": "GlobalAdam"}}), '"GlobalAdam". Did you mean "Adam"'),
        (spec_with({"name": "PPO", "action_pdtype": "Beta"}), 'no "Beta" distribution'),
    ],
)
def test_what_the_lab_lacks_is_refused_with_the_nearest_thing(spec, problem):
    with pytest.raises(slm_lab.SpecError, match=problem):
        session_of(spec)


@pytest.mark.parametrize(
    ("retired", "current"),
    [
        ("Pendulum-v0", "Pendulum-v1"),
        ("LunarLander-v2", "LunarLander-v3"),
        ("HalfCheetah-v3", "HalfCheetah-v5"),
        ("RoboschoolAnt-v1", "Ant-v5"),
        ("PongDeterministic-v4", "PongNoFrameskip-v4"),
    ],
)
def test_a_retired_id_gives_the_set_that_fixes_it(retired, current):
    with pytest.raises(slm_lab.SpecError, match=f"--set env.name={current}$"):
        slm_lab.load_spec("demo.json", "ppo_cartpole", {"env.name": retired})


def test_a_recurrent_net_with_a_replay_reads_the_last_seq_len_states():
    session = play(blocks("DQN", frames=2, length=9, agent={"net": {"type": "RecurrentNet", "seq_len": 4}}))
    assert session.aeb_space.state[0, 0, 0].ravel().tolist() == [0, 0, 1, 2]


def test_the_critics_optimiser_takes_nothing_from_the_actors():
    net = {"actor_optim_spec": {"name": "AdamW", "weight_decay": 0.5}, "critic_optim_spec": {"name": "AdamW"}}
    optimizers = algorithm_of(session_of(spec_with({"name": "PPO"}, net))).optimizers
    assert [own.settings.weight_decay for own in optimizers] == [0.5, 0.01]


def test_one_agents_keys_change_only_its_own_environments():
    agents = [
        {"algorithm": {"name": "PPO", "normalize_state": True}},
        {"algorithm": {"name": "DQN"}, "memory": {"name": "Replay"}, "net": {"type": "RecurrentNet"}},
    ]
    env = {"name": "CartPole-v1", "max_frame": 10, "num_envs": None}
    spec = slm_lab.Spec.parse({"agent": agents, "env": [env, env], "body": {"product": "inner"}})
    assert [(own.normalize_obs, own.frames) for own in spec.env] == [(True, 1), (False, 8)]


def test_a_key_that_another_overrules_is_listed(caplog):
    session_of(spec_with({"name": "ActorCritic", "lam": 0.9, "num_step_returns": 5}))
    assert "agent.algorithm.num_step_returns" in caplog.text
