"""Recurrent nets that learn off-policy, from a SequenceReplay."""

import numpy as np
import pytest
import torch

from slm_lab import SpecError
from slm_lab.agent.returns import next_columns
from slm_lab.compute.step import as_batch
from slm_lab.spec.settings import with_defaults
from tests.support import algorithm_of, blocks, play, score, session_of

NET = {"type": "RecurrentNet", "fc_hid_layers": [], "rnn_hidden_size": 16, "seq_len": 4}
AGENT = {"net": NET, "memory": {"name": "SequenceReplay", "burn_in": 2}}
UNTRAINED = with_defaults(AGENT, {"algorithm": {"training_start_step": 10**6}})


def outputs_in_order(net, last, first=0, carry=None):
    """What a net gives at each step of a Counter's episode, one step at a time."""
    carry, outputs = torch.zeros(1, net.carry_size) if carry is None else carry, []
    for t in range(first, last + 1):
        batch = {"state": torch.tensor([[float(t)]]), net.carry_key: carry}
        outputs.append(net(batch))
        carry = batch[f"next_{net.carry_key}"]
    return torch.cat(outputs)


@pytest.mark.parametrize(
    ("length", "more"),
    [
        (12, {}),
        (2, {"algorithm": {"num_step_returns": 3}}),
        (12, {"algorithm": {"num_step_returns": 3}, "memory": {"max_size": 41}, "net": {"cell_type": "LSTM"}}),
        (7, {"memory": {"burn_in": 0}, "net": {"rnn_num_layers": 2}}),
    ],
    ids=["long", "short", "overwritten", "no burn-in"],
)
@torch.no_grad()
def test_a_replayed_net_gives_what_it_gave_as_it_acted(length, more):
    dqn = algorithm_of(
        play(blocks("DQN", "Counter", 100, length=length, num_envs=2, agent=with_defaults(UNTRAINED, more)))
    )
    expected, seen = outputs_in_order(dqn.q.net, length), set()
    for _ in range(10):
        batch = as_batch(dqn.sample())
        for side in (batch, next_columns(batch)):
            torch.testing.assert_close(dqn.q.net(side), expected[side["state"][:, 0].long()])
        seen |= set(batch["state"][:, 0].tolist())
    assert seen == set(range(length))


def test_a_stale_carry_goes_through_the_burn_in_which_takes_no_gradient():
    dqn = algorithm_of(play(blocks("DQN", "Counter", 80, length=40, agent=UNTRAINED)))
    batch = as_batch(dqn.memory.read(np.array([20])))
    batch["carry0"], batch["history"] = batch["carry0"] + 1, batch["history"].requires_grad_()
    steps, outputs = batch["state"][:, 0].long(), dqn.q.net(batch)
    first = int(steps.min()) - 2
    torch.testing.assert_close(outputs, outputs_in_order(dqn.q.net, 40, first, batch["carry0"])[steps - first])
    [gradient] = torch.autograd.grad(outputs.sum(), batch["history"])
    assert gradient.ravel().ne(0).tolist() == [False] * 2 + [True] * 4 + [False]


@pytest.mark.parametrize("name", ["DoubleDQN", "SoftActorCritic"])
def test_a_cue_is_recalled_with_no_stacked_frames(name):
    session = play(blocks(name, "Recall", 1200, num_envs=4, agent=AGENT))
    assert (score(session), session.spec.env[0].frames) == (1, 1)


def test_a_recurrent_critic_of_continuous_actions_counts_the_steps_that_it_cannot_see():
    agent = with_defaults(AGENT, {"algorithm": {"gamma": 0.5}, "net": {"lr_scheduler_spec": {"name": "LinearToZero"}}})
    sac = algorithm_of(play(blocks("SoftActorCritic", "ContinuousConstant", 1200, num_envs=4, agent=agent)))
    batch = as_batch(sac.sample())
    with torch.no_grad():
        q = sac.critics(batch["state"], batch["action"], batch).mean(0)
    assert q.tolist() == pytest.approx([[1.75, 1.5, 1][t] for t in batch["position"].ravel()], abs=0.1)


@pytest.mark.parametrize(("defaults", "memory", "frames"), [("tuned", "SequenceReplay", 1), ("classic", "Replay", 4)])
def test_a_recurrent_net_gets_sequences_unless_the_defaults_are_classic(defaults, memory, frames):
    spec = session_of(blocks("DQN", agent={"net": NET}, meta={"defaults": defaults})).spec
    assert (spec.agent[0].memory.name, spec.env[0].frames) == (memory, frames)


@pytest.mark.parametrize(
    ("name", "net", "problem"),
    [("CrossQ", NET, "cannot learn from sequences"), ("DQN", {"type": "MLPNet"}, "RecurrentNet")],
)
def test_what_cannot_work_is_refused(name, net, problem):
    with pytest.raises(SpecError, match=problem):
        session_of(blocks(name, agent=AGENT | {"net": net}))
