"""The net for boards."""

import numpy as np
import onnxruntime
import pytest
import torch

import slm_lab
from tests.rivalry.test_games import TICTACTOE, entry_of, spec_of
from tests.support import blocks, session_of

pytestmark = pytest.mark.usefixtures("no_report")
NET = {"type": "BoardNet", "conv_hid_layers": [[8, 3, 1, 1, 1]], "actor_init_std": 9}


def connect_four(**net):
    spec = spec_of("PPO", TICTACTOE, 200, agent={"net": NET | net})
    return spec | {"env": spec["env"] | {"name": "classic/connect_four-v3"}}


def test_a_pattern_that_moves_along_the_board_takes_its_column_along_and_keeps_its_value():
    algorithm, boards = session_of(connect_four()).algorithms[0], torch.zeros(2, 6, 7, 2)
    boards[0, 3, 2, 0] = boards[1, 3, 4, 0] = 1
    batch = {"state": boards.flatten(1)}
    scores, values = algorithm.actor.head(algorithm.actor.net(batch)), algorithm.critic(batch)
    torch.testing.assert_close(scores[0, 1:4], scores[1, 3:6])
    torch.testing.assert_close(values[0], values[1])
    assert not torch.allclose(scores[0, 1:4], scores[1, 1:4])


def test_each_cell_has_its_own_action_and_the_edge_can_be_seen():
    net = NET | {"conv_hid_layers": [[8, 1, 1, 0, 1]]}
    near, wide = (session_of(spec_of("PPO", TICTACTOE, 9, agent={"net": n})).algorithms[0].actor for n in (net, NET))
    boards = torch.zeros(2, 3, 3, 2)
    boards[1, 1, 2, 0] = 1
    empty, marked = near.head(near.net({"state": boards.flatten(1)}))
    assert (~torch.isclose(empty, marked)).nonzero().tolist() == [[5]]
    corner, *_, centre = wide.head(wide.net({"state": boards.flatten(1)}))[0, :5]
    assert not torch.isclose(corner, centre)


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_it_trains_with_seat_ids_and_is_exported(algorithm, tmp_path):
    agent = {"net": NET if algorithm == "PPO" else {"type": "BoardNet"}, "seat_ids": ["player_1", "player_2"]}
    assert entry_of(spec_of(algorithm, TICTACTOE, 200, agent=agent), tmp_path)["updates"]
    model = onnxruntime.InferenceSession(slm_lab.open_run(tmp_path).export()[0])
    board = np.eye(3, dtype=np.int8)[[0, 2, 2, 1, 2, 2, 2, 2, 2]]
    seen = {"observation": board[:, :2].reshape(3, 3, 2), "action_mask": board[:, 2]}
    types = {"tensor(float)": np.float32, "tensor(bool)": bool, "tensor(int8)": np.int8}
    inputs = {
        entry.name: seen["action_mask" if "mask" in entry.name else "observation"][None].astype(types[entry.type])
        for entry in model.get_inputs()
    }
    assert model.run(None, inputs)[0][0] == slm_lab.load_policy(tmp_path, body="player_1").act(seen)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (connect_four(conv_hid_layers=[[8, 4, 1, 0, 1]]), "keep the size of the board"),
        (connect_four(layer_norm=True), "no dense layers"),
        (blocks("PPO", "CartPole-v1", 9, agent={"net": NET}), "one board"),
    ],
)
def test_what_does_not_fit_is_named(spec, message):
    with pytest.raises(slm_lab.SpecError, match=message):
        session_of(spec)
