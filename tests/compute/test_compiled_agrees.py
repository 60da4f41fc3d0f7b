"""Every algorithm trains to the same weights compiled, traced and eagerly, within rounding."""

import numpy as np
import pytest

from slm_lab.spec.settings import with_defaults
from tests.support import LEARNERS, OFFLINE, algorithm_of, blocks, play, record

CONV = {"conv_hid_layers": [[4, 4, 4, 0, 1]], "fc_hid_layers": [8]}
RNN = {"type": "RecurrentNet", "fc_hid_layers": [], "rnn_hidden_size": 8, "seq_len": 2, "cell_type": "LSTM"}
# Between them, these cover each kind of net, action, observation and memory too.
CASES = {
    "PPO": {"env": "Recall", "hybrid": True, "agent": {"net": RNN}},
    "ActorCritic": {"env": "CartPole-v1", "normalize_obs": True, "agent": {"net": {"optim_spec": {"name": "RMSprop"}}}},
    "ACKTR": {"env": "CartPole-v1"},
    "Reinforce": {"env": "CartPole-v1", "agent": {"algorithm": {"training_frequency": 1}}},
    "SARSA": {"env": "CartPole-v1"},
    "DQN": {"env": "CartPole-v1"},
    "VanillaDQN": {"env": "CartPole-v1"},
    "DoubleDQN": {
        "env": "NameTheSide",
        "observations": "image_in_dict",
        "agent": {"net": CONV | {"type": "DuelingConvNet"}, "memory": {"name": "PrioritizedReplay"}},
    },
    "SoftActorCritic": {"env": "Pendulum-v1", "agent": {"algorithm": {"alpha_lr": 0.01}}},
    "CrossQ": {"env": "Pendulum-v1", "agent": {"algorithm": {"policy_delay": 1}}},
    "TD3": {"env": "Pendulum-v1", "agent": {"algorithm": {"policy_delay": 1}}},
}


@pytest.mark.parametrize("name", [*LEARNERS, *OFFLINE])
def test_compiled_traced_and_eager_agree(name, caplog, tmp_path):
    # Adam turns a gradient that is only rounding noise into a whole step, unless eps is well above that noise.
    calm = {} if name == "ACKTR" else {"agent": {"net": {"optim_spec": {"eps": 1e-3, "lr": 0.003}}}}
    if name in OFFLINE:
        calm = with_defaults(calm, {"agent": {"memory": {"dataset": record(tmp_path, "Pendulum-v1", episodes=1)}}})
    keys = with_defaults(calm, CASES.get(name, {"env": "Pendulum-v1"}))
    start, eager, traced, compiled = (
        play(blocks(name, frames=128, num_envs=4, meta={"compile": compiles, "trace": traces}, **keys), frames)
        for compiles, traces, frames in [(False, False, 1), (False, False, 128), (False, True, 128), (True, False, 128)]
    )
    assert all(step.is_traced for step in algorithm_of(traced).trainer.steps.updates.values())
    assert not any(step.is_traced for step in algorithm_of(eager).trainer.steps.updates.values())
    assert len(compiled.compiler.compiled_steps) >= (1 if name in OFFLINE else 2)  # those never act while they train
    assert "eagerly" not in caplog.text
    assert algorithm_of(eager).updates == algorithm_of(compiled).updates >= 2
    assert max(np.abs(eager.weights()[key] - start.weights()[key]).max() for key in eager.weights()) > 1e-3
    for key, expected in eager.weights().items():
        for other in (traced, compiled):
            np.testing.assert_allclose(other.weights()[key], expected, atol=1e-5, rtol=1e-5, err_msg=key)
