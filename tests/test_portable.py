"""What has to work on every system. Nothing here sends a signal."""

import pytest

import slm_lab
from tests.search.support import hashes, paying
from tests.support import blocks

pytestmark = pytest.mark.usefixtures("no_report")


def test_seeds_in_workers_and_copies_in_workers_give_what_one_process_does(tmp_path):
    def trained(name, workers, **keys):
        spec = blocks("PPO", frames=64, num_envs=2, meta={"max_session": 2, "workers": workers}, **keys)
        return hashes(slm_lab.Trial(slm_lab.Spec.parse(spec), tmp_path / name).run())

    assert trained("alone", 1) == trained("seeds", 2) == trained("copies", 1, stepping="workers")


def test_a_search_runs_in_workers(tmp_path):
    spec = slm_lab.Spec.parse(paying({"env.pay__grid_search": [1, 2, 0]}, meta={"workers": 2}))
    assert slm_lab.Experiment(spec, tmp_path).run()["search"]["best_trial"] == 1
