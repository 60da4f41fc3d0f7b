"""The seeds of one trial, on local workers."""

import json
import os
import subprocess
import sys

import pytest

import slm_lab
from slm_lab.workers.process import usable_cores
from tests.search.support import hashes, read_json, rows
from tests.support import ROOT, blocks, run_cli, write_spec

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="two workers need two cores")

SCRIPT = """
import json, os, sys, gymnasium, pytest, torch, slm_lab
from slm_lab.experiment.runs.record import Record
from tests.envs import Counter

class Mine(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"pid": os.getpid(), "threads": torch.get_num_threads()}

class Named(Mine): ...

class Direct(Mine): ...

class WaveSettings(slm_lab.NetSettings):
    features: int = 5

class Wave(slm_lab.Net):
    Settings = WaveSettings

    def __init__(self, settings, states):
        super().__init__(settings, states)
        self.layer, self.width = torch.nn.Linear(states.width, settings.features), settings.features

    def forward(self, batch):
        return torch.sin(self.layer(batch["state"]))

gymnasium.register("Mine-v0", Mine)
gymnasium.register("Named-v0", "__main__:Named")
Record._write_report = lambda self: None
spec = json.load(sys.stdin)
for workers in (1, 2):
    spec["meta"]["workers"] = workers
    (trial := slm_lab.Trial(slm_lab.Spec.parse(spec), f"on{workers}")).run()
with pytest.raises(slm_lab.RunError, match="load_run"):
    slm_lab.get_session_data(trial.session)
"""


def test_workers_are_reused_know_a_script_and_change_no_result(tmp_path):
    meta = {"max_session": 4, "eval_episodes": 2}
    spec = blocks("PPO", frames=96, agent={"net": {"type": "__main__:Wave"}}, meta=meta, info_keys=["pid", "threads"])
    spec["env"] = [spec["env"] | {"name": name} for name in ("Mine-v0", "Named-v0", "__main__:Direct")]
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "script.py"], input=json.dumps(spec).encode(), cwd=tmp_path, env=variables, check=True
    )
    alone, shared = (read_json(tmp_path / name / "summary.json") for name in ("on1", "on2"))
    assert hashes(alone) == hashes(shared) and len(set(hashes(alone))) == 4
    for session in range(4):
        assert rows(tmp_path / "on1", session) == rows(tmp_path / "on2", session)
    seen = [slm_lab.load_run(tmp_path / "on2", session=session)[0, 0, 0].iloc[-1] for session in range(4)]
    assert len({row["pid"] for row in seen}) == 2 and {row["threads"] for row in seen} == {1}


def test_one_failing_seed_is_named_and_the_others_finish(tmp_path):
    meta = {"max_session": 3, "workers": 2}
    spec = blocks(env="tests.search.envs:FirstFails", frames=30, meta=meta, num_envs=1, claim=str(tmp_path / "claim"))
    done = run_cli(write_spec(tmp_path, spec), "mine", "train", "--json", "--out", tmp_path / "run")
    assert done.returncode == 1 and "ZeroDivisionError: the physics broke" in done.stderr
    summary = json.loads(done.stdout)
    [failed] = [entry for entry in summary["sessions"] if entry["status"] == "failed"]
    assert f"session {failed['session']} (seed {failed['seed']})" in done.stderr
    assert "the physics broke" in (tmp_path / "run" / "report.html").read_text()
    assert summary["status"] == "failed"
    assert sorted(entry["status"] for entry in summary["sessions"]) == ["failed", "finished", "finished"]
