import numpy as np
import pytest
import torch

from slm_lab import RunError, SpecError
from slm_lab.agent.rollouts import Rollout
from slm_lab.compute.step import as_batch
from slm_lab.compute.weights import Target
from tests.support import advance, algorithm_of, blocks, play, session_of

RNN = {"type": "RecurrentNet", "fc_hid_layers": [], "rnn_hidden_size": 8, "seq_len": 4}


@pytest.mark.parametrize("copies", [1, 3])
def test_the_target_syncs_on_its_own_count_of_frames(copies, monkeypatch):
    syncs = []
    monkeypatch.setattr(Target, "follow", lambda self, fraction, live: syncs.append(fraction))
    agent = {"algorithm": {"training_frequency": 10, "training_start_step": 0}, "net": {"update_frequency": 501}}
    assert algorithm_of(play(blocks("DQN", frames=5010, num_envs=copies, agent=agent))).updates == 501
    assert syncs == [1.0] * 10


def catch_up(session, frame):
    """Move the target nets as a training at this frame would."""
    advance(session, frame)
    algorithm = algorithm_of(session)
    algorithm.learn = lambda: None
    algorithm.trainer.train()
    return algorithm


def test_polyak_counts_frames_and_weighs_the_online_net():
    net = {"update_type": "polyak", "polyak_coef": 0.5, "update_frequency": 2}
    session = play(blocks("DQN", num_envs=4, agent={"net": net}), frames=4)
    algorithm = catch_up(session, 4)
    algorithm.optimizers[0].weights.flat.fill_(1)
    algorithm.target.weights.flat.zero_()
    catch_up(session, 8)
    assert algorithm.target.net.head.bias.tolist() == [0.75, 0.75]


@pytest.mark.parametrize(
    ("name", "algorithm", "copies", "updates"),
    [
        ("DQN", {"training_frequency": 4, "training_iter": 2, "training_batch_iter": 3}, 1, 24 * 6),
        ("DQN", {"training_frequency": 1}, 8, 12),
        ("SoftActorCritic", {"training_frequency": 1, "training_iter": None}, 8, 96),
        ("PPO", {"time_horizon": 20, "minibatch_size": 32, "training_epoch": 3}, 4, 2 * 3 * 3),
        ("ActorCritic", {"num_step_returns": 5}, 4, 8),
        ("Reinforce", {"training_frequency": 10}, 1, 5),
    ],
)
def test_updates_are_counted_as_the_settings_say(name, algorithm, copies, updates):
    assert (
        algorithm_of(play(blocks(name, frames=160, num_envs=copies, agent={"algorithm": algorithm}))).updates == updates
    )


@pytest.mark.parametrize(("name", "expected"), [("DQN", 2), ("VanillaDQN", 3), ("DoubleDQN", 1)])
def test_each_q_target_takes_only_legal_actions(name, expected):
    algorithm = algorithm_of(session_of(blocks(name, "MaskedBandit", agent={"net": {"hid_layers": []}})))
    with torch.no_grad():
        algorithm.q.head.bias[:] = torch.tensor([100, 0, 3])
        if algorithm.has_target:
            algorithm.target.net.head.bias[:] = torch.tensor([100, 2, 1])
    assert (
        algorithm.next_value({"state": torch.zeros(1, 1), "mask": torch.tensor([[False, True, True]])}).item()
        == expected
    )


@pytest.mark.parametrize("net", [{}, RNN, RNN | {"cell_type": "LSTM", "rnn_num_layers": 2}])
def test_before_any_update_training_sees_the_policy_that_acted(net):
    agent = {"algorithm": {"time_horizon": 1000}, "net": net | {"actor_init_std": 3}}
    ppo = algorithm_of(play(blocks("PPO", "CartPole-v1", 403, num_envs=8, agent=agent)))
    rollout = Rollout(ppo, ppo.sample())
    assert rollout["terminated"].sum() > 4
    for minibatch in rollout.minibatches(rollout.for_update(log_prob=rollout["log_prob"]), 32, 1):
        batch = as_batch(minibatch)
        torch.testing.assert_close(ppo.actor(batch).log_prob(batch["action"]), batch["log_prob"], atol=1e-5, rtol=0)


def test_one_episode_leaves_no_trace_in_the_next():
    ppo = algorithm_of(play(blocks("PPO", frames=12, agent={"net": RNN})))
    batch = as_batch(Rollout(ppo, ppo.sample()).for_update())
    before = ppo.critic(batch)
    batch["state"][:3] += 5
    changed = ppo.critic(batch) != before
    assert changed.tolist() == [True] * 3 + [False] * 9


@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_cells_agree_with_torch(cell):
    net = algorithm_of(session_of(blocks("PPO", agent={"net": RNN | {"cell_type": cell, "init_fn": None}}))).actor.net
    own, reference = net.cells[0], getattr(torch.nn, cell)(1, 8)
    reference.load_state_dict(
        {
            f"{kind}_{side}_l0": getattr(layer, kind)
            for side, layer in (("ih", own.from_input), ("hh", own.from_output))
            for kind in ("weight", "bias")
        }
    )
    state = torch.linspace(-1, 1, 4)[:, None]
    found = net({"state": state, "carry0": torch.zeros(4, net.carry_size), "restart": torch.zeros(4, dtype=torch.bool)})
    torch.testing.assert_close(found, reference(state)[0])


def test_a_gradient_summed_over_pieces_is_that_of_the_whole_batch():
    agent = {"algorithm": {"training_frequency": 1000}, "net": {"optim_spec": {"name": "SGD", "lr": 1.0}}}
    reinforce = algorithm_of(play(blocks("Reinforce", frames=600, agent=agent)))
    rollout = Rollout(reinforce, reinforce.sample())
    columns = rollout.for_update(advantage=np.linspace(-1, 2, 600))
    batch, weights = as_batch(columns), reinforce.optimizers[0].weights
    loss = -(batch["advantage"] * reinforce.actor(batch).log_prob(batch["action"])).mean()
    expected = weights.flat - torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights.current())])
    rollout.optimize_on_all(columns)
    torch.testing.assert_close(weights.flat, expected)
    assert reinforce.updates == 1


@pytest.mark.parametrize(("actions", "target"), [("box", -2), ("discrete", 0.5 * np.log(3))])
def test_the_temperature_steers_the_entropy_to_its_target(actions, target):
    agent = {"algorithm": {"alpha_init": 1, "alpha_lr": 0.03}}
    session = play(blocks("SoftActorCritic", "Bandit", 3000, num_envs=4, actions=actions, agent=agent), 2400)
    algorithm_of(session).report()
    advance(session, 3000)
    assert algorithm_of(session).report()["entropy"] == pytest.approx(target, abs=0.15)


def test_a_loss_that_is_not_finite_stops_the_run():
    spec = blocks("DQN")
    spec["agent"]["algorithm"]["name"] = "tests.components:Diverging"
    with pytest.raises(RunError, match=r"\), frame 68: the loss of .* is nan"):
        play(spec)


@pytest.mark.parametrize(
    ("name", "agent", "problem"),
    [
        ("PPO", {"memory": {"name": "Replay"}}, "PPO is on-policy"),
        ("DQN", {"memory": {"name": "OnPolicyReplay"}}, "DQN is off-policy"),
        ("PPO", {"net": {"type": "DuelingMLPNet"}}, "Use MLPNet"),
        ("PPO", {"net": {"type": "ConvNet"}}, "no image that these layers fit"),
        ("PPO", {"net": {"shared": True}, "critic_net": {"hid_layers": [4]}}, "no net of its own"),
        ("DQN", {"critic_net": {"hid_layers": [4]}}, "DQN has no critic_net"),
        ("DQN", {"algorithm": {"explore_var_spec": 2}}, "epsilon is a chance"),
        ("DQN", {"net": {"loss_spec": {"name": "CrossEntropyLoss"}}}, "cannot fit a value"),
        ("DQN", {"net": {"optim_spec": {"name": "LBFGS"}}}, "LBFGS cannot train"),
        ("DQN", {"net": {"lr_scheduler_spec": {"name": "ReduceLROnPlateau"}}}, "cannot follow a frame count"),
        ("ACKTR", {"net": {"optim_spec": {"name": "Adam"}}}, "one SGD"),
        ("SoftActorCritic", {"critic_net": {"polyak_coef": 0}}, "critic_net.polyak_coef: 0 would freeze"),
        ("CrossQ", {"critic_net": {"batch_norm": False}}, "diverges without it"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(name, agent, problem):
    with pytest.raises(SpecError, match=problem):
        session_of(blocks(name, agent=agent))


@pytest.mark.parametrize("keys", [{"normalize_obs": True}, {"frame_op_len": 2}], ids=str)
@pytest.mark.parametrize("net", [{"batch_norm": True}, RNN | {"batch_norm": True}])
def test_running_statistics_never_move_between_acting_and_learning(net, keys):
    agent = {"net": net | {"actor_init_std": 1, "optim_spec": {"lr": 0}}}
    session = play(blocks("PPO", "CartPole-v1", 256, num_envs=4, agent=agent, **keys), 64)
    ppo = algorithm_of(session)
    ppo.report()
    advance(session, 256)
    assert ppo.report()["approx_kl"] == pytest.approx(0, abs=1e-7)
    assert ppo.actor.net.layers[0].count == 4
    assert len(ppo.carriers) == (2 if "type" in net else 0)


def test_each_target_follows_its_own_nets_settings():
    session = play(blocks("TD3", "Pendulum-v1", agent={"critic_net": {"polyak_coef": 0.5}}), 1)
    td3 = catch_up(session, 1)
    for optimizer, target in zip(td3.optimizers, (td3.target_actor, td3.target_critics), strict=True):
        optimizer.weights.flat.fill_(1)
        target.weights.flat.zero_()
    catch_up(session, 2)
    assert [td3.target_actor.weights.flat[0], td3.target_critics.weights.flat[0]] == pytest.approx([0.05, 0.5])


def test_a_net_for_images_takes_its_own_keys_without_being_named():
    agent = {"algorithm": {"name": "PPO"}, "net": {"fc_hid_layers": [8], "critic_optim_spec": {"name": "Adadelta"}}}
    resolved = session_of(blocks(env="ALE/Pong-v5") | {"agent": agent}).spec.agent[0]
    assert (resolved.net.type, resolved.net.shared, resolved.critic_net.optim_spec.lr) == ("ConvNet", False, 1.0)
