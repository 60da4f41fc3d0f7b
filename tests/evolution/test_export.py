"""Champions as files that need no part of the lab."""

import runpy
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import slm_lab
from tests.envs import ACTION_SPACES
from tests.rollout.test_policy import assert_onnx_agrees
from tests.support import blocks, game, session_of

pytestmark = pytest.mark.usefixtures("no_report")
COLOUR = spaces.Box(0, 255, (6, 4, 3), np.uint8)
OBSERVATIONS = {
    "vector": spaces.Box(-3, 3, (4,)),
    "screen": COLOUR,
    "parts": spaces.Dict({"it's": COLOUR, "speed": spaces.Box(-1, 1, (9,)), "gear": spaces.MultiDiscrete([3, 4])}),
}


class Noise(gymnasium.Env):
    def __init__(self, observations="vector", actions="discrete"):
        self.observation_space, self.action_space = OBSERVATIONS[observations], ACTION_SPACES[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), self.np_random.random(), False, False, {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


def noise(name, algorithm=None, **keys):
    agent = {"algorithm": {"name": name, "population": 8, **(algorithm or {})}}
    return blocks(name, f"{__name__}:Noise", 400, max_t=5, isolation="none", **keys) | {"agent": agent}


def evolved(spec, out):
    session_of(spec, out).run()
    return slm_lab.open_run(out)


GRAPHS = {
    "plain": noise("TPG"),
    "memory": noise("TPG", {"memory_writes": "cauchy", "memory_rows": 3, "operations": "full"}, actions="tuple"),
    "real actions": noise("TPG", {"real_actions": True, "operations": "robo"}, actions="dict", frame_op_len=2),
    "parts": noise("TPG", {"keep_registers": False, "traversal": "learner"}, observations="parts", actions="box"),
    "branches": noise("TPG", observations="screen", actions="multi_discrete"),
    "masked": game("TPG", "classic/tictactoe-v3", 100) | {"agent": {"algorithm": {"name": "TPG", "population": 8}}},
}


@pytest.mark.parametrize("case", GRAPHS)
def test_an_exported_graph_acts_as_its_policy_does(case, tmp_path):
    run = evolved(GRAPHS[case], tmp_path)
    [file], policy = run.export(), run.policy
    exported, actions = runpy.run_path(str(file))["Policy"](), set()
    policy.observation_space.seed(0)
    for step in range(200):
        if not step % 10:
            policy.reset()
            exported.reset()
        observation = policy.observation_space.sample()
        if case == "masked":
            observation["action_mask"][step % 9] = 1
        action = policy.act(observation)
        ours = exported.act(observation)
        flat = [spaces.flatten(policy.action_space, each).tolist() for each in (ours, action)]
        assert flat[0] == flat[1] and policy.action_space.contains(ours)
        actions.add(str(action))
    assert len(actions) > 1


def test_a_graphs_file_imports_no_part_of_the_lab_and_an_edited_one_is_kept(tmp_path):
    run = evolved(GRAPHS["memory"], tmp_path)
    file = tmp_path / "export" / "agent0_TPG.py"
    assert run.export() == run.export() == [file]
    code = "import sys, agent0_TPG; agent0_TPG.Policy().act([0, 1, 2, 3]); assert 'slm_lab' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=file.parent, check=True)
    file.write_text(edited := file.read_text() + "# mine\n")
    with pytest.raises(slm_lab.SpecError, match="never overwritten"):
        run.export()
    assert file.read_text() == edited


CODED = {"downsample": [2, 1], "subtract_background": True, "max_centroids": 12, "tolerance": 0.02}
NETS = {
    "recurrent": noise("NES", {"hid_layers": [5], "recurrent": True, "activation": "logistic"}, actions="tuple"),
    "dictionary": noise("NES", {"compressor": CODED, "mu_init": 1}, observations="screen", actions="dict"),
    "paper": noise("NES", {"compressor": CODED | {"coding": "paper"}, "mu_init": 1}, observations="screen"),
    "masked": game("NES", "classic/tictactoe-v3", 100),
}


@pytest.mark.parametrize("case", NETS)
def test_an_exported_net_acts_as_its_policy_does(case, tmp_path):
    run = evolved(NETS[case], tmp_path)
    [file] = run.export()
    assert_onnx_agrees(file.read_bytes(), run.policy)


def test_an_agent_with_nothing_to_export_is_named(tmp_path):
    with pytest.raises(slm_lab.SpecError, match="Random: there is no net"):
        evolved(blocks("Random", "CartPole-v1", 10), tmp_path).export()
