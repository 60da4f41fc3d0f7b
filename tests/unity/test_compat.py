"""Unity's own client works through the compatibility module, and agrees that the stand-in is a player."""

import subprocess
import sys
from contextlib import closing

import numpy as np

from tests.support import ROOT
from tests.unity.stock import StockEnvironment


def test_the_stock_environment_launches_and_steps_the_stand_in(stage):
    with closing(StockEnvironment(str(stage.player), seed=7, additional_args=stage.env()["args"])) as env:
        env.reset()
        ((name, spec),) = env.behavior_specs.items()
        action = spec.action_spec.empty_action(12)
        action.continuous[:] = 0.5
        env.set_actions(name, action)
        env.step()
        decisions, _ = env.get_steps(name)
    assert decisions.obs[0].shape == (12, 8)
    assert np.allclose(decisions.reward, 0.1)
    (player,) = stage.players()
    assert player["seed"] == 7
    assert player["steps"][1]["actions"] == [[id, 0.5, 0.5] for id in range(12)]


def test_loading_needs_neither_distutils_nor_torch_and_leaves_no_trace():
    code = (
        "import sys; sys.modules['distutils'] = sys.modules['torch'] = None\n"
        "import slm_lab.env.unity.player\n"
        "assert 'distutils.version' not in sys.modules\n"
        "from mlagents_envs.environment import logger; logger.warning('careful')"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "careful\n")
