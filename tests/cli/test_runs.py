"""The modes that take a run, and how a run ends when things go wrong."""

import json
import os
import subprocess
import time

import imageio.v3 as imageio
import psutil
import pytest

import slm_lab
from tests.resuming import outcome
from tests.support import ROOT, blocks, command, run_cli, write_spec

NO_DISPLAY = {key: value for key, value in os.environ.items() if "DISPLAY" not in key}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(processes):
    return [own for own in psutil.wait_procs(processes, timeout=5)[1] if own.status() != psutil.STATUS_ZOMBIE]


def test_latest_is_scored_shown_exported_and_compared(tmp_path, no_report):
    run = tmp_path / "data" / "a@run"
    spec = blocks("PPO", "CartPole-v1", 300, meta={"max_session": 2, "eval_frequency": 100, "eval_max_t": 30})
    trained = slm_lab.Trial(slm_lab.Spec.parse(spec), run).run()
    slm_lab.Session(slm_lab.Spec.parse(blocks(frames=3)), tmp_path / "data" / "dev", dev=True).run()
    before = outcome(run)

    def lab(*arguments):
        done = run_cli(*arguments, "--json", cwd=tmp_path, env=NO_DISPLAY)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    scored, notices = lab("eval@latest", "--episodes", 7, "--seed", 3, "--checkpoint", "last", "--set", "env.max_t=4")
    assert "The latest run is data/a@run" in notices
    for entry, original in zip(scored["sessions"], trained["sessions"], strict=True):
        assert entry["weights_sha256"] == original["weights_sha256"]
        assert (entry["bodies"][0]["episodes"], entry["bodies"][0]["eval_return"]) == (7, 4)

    other = run_cli(f"eval@{run}", "--set", "env.name=Acrobot-v1")
    assert (other.returncode, "the saved policy has no net for its spaces" in other.stderr) == (2, True)

    shown, _ = lab(f"enjoy@{run}", "--session", 1, "--video", tmp_path / "my film.mp4")
    assert len(list(imageio.imiter(tmp_path / "my film.mp4"))) == shown["sessions"][0]["bodies"][0]["eval_return"]
    assert imageio.imread(lab(f"enjoy@{run}")[0]["files"][0], index=None).shape[1:3] == (400, 600)
    assert lab(f"export@{run}")[0]["files"] == [str(run / "export" / "agent0_PPO.onnx")]
    lab(f"report@{run}", "--with", "data/dev", "--out", "both")
    assert (tmp_path / "both" / "report.html").exists()
    assert outcome(run) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval"], "eval needs a run"),
        (["train"], "expected [SPEC_FILE SPEC_NAME]"),
        (["dev@x"], "dev takes no @RUN"),
        (["train@x", "--episodes", "3"], "train@RUN takes no --episodes"),
        (["eval@x", "--checkpoint", "first"], "--checkpoint is best or last"),
    ],
)
def test_arguments_that_do_not_go_together(arguments, message):
    done = run_cli(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_kill_9_loses_nothing_and_two_processes_cannot_write_one_run(tmp_path, no_report):
    meta = {"checkpoint_frequency": 150, "log_frequency": 100, "max_session": 2, "workers": 2}
    spec, run = blocks("DQN", "Slow", 1500, length=7, meta=meta), tmp_path / "run"
    with subprocess.Popen(command(write_spec(tmp_path, spec), "mine", "train", "--out", run), cwd=ROOT) as process:
        wait_for(lambda: list(run.glob("t0/s0/checkpoint/*[1-9].json")))
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(psutil.signal.SIGSTOP)
        with pytest.raises(slm_lab.SpecError, match="another process is writing"):
            slm_lab.Trial.resume(run).run()
        process.kill()
    assert not alive(children)
    slm_lab.Trial.resume(run, {"meta.workers": 1}).run()
    slm_lab.Trial(slm_lab.Spec.parse(spec | {"meta": spec["meta"] | {"workers": 1}}), tmp_path / "whole").run()
    assert outcome(run) == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"fault": "hang"}, r"environment 0 \(tests.envs:Faulty\), frame 6: it has hung for 0.5 s.*envs\.py"),
        (
            {"fault": "hang", "num_envs": 2, "stepping": "workers", "only_in_child_of": os.getpid()},
            "frame 12: it has hung",
        ),
        ({"fault": "quit"}, r"frame 6: something called exit\(0\)"),
    ],
)
def test_a_hang_or_an_exit_fails_the_run_and_leaves_its_checkpoint_and_no_child(keys, cause, tmp_path, no_report):
    before = set(psutil.Process().children())
    spec = blocks("PPO", "Faulty", 100, timeout=0.5, meta={"checkpoint_frequency": 4}, **keys)
    with pytest.raises(slm_lab.RunError, match=cause):
        slm_lab.Session(slm_lab.Spec.parse(spec), tmp_path).run()
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    assert not alive(set(psutil.Process().children()) - before)
    assert slm_lab.load_policy(tmp_path).act([0.0]) in (0, 1)


def test_sigterm_twice_to_every_process_still_saves(tmp_path):
    spec, run = (
        blocks("PPO", "Slow", 10**6, num_envs=2, stepping="workers", meta={"log_frequency": 20}),
        tmp_path / "run",
    )
    with subprocess.Popen(command(write_spec(tmp_path, spec), "mine", "train", "--out", run), cwd=ROOT) as process:
        wait_for(lambda: (run / "t0/s0/train.csv").exists() and (run / "t0/s0/train.csv").read_text().count("\n") > 2)
        lab = psutil.Process(process.pid)
        for own in (*lab.children(), lab, lab):
            own.terminate()
            time.sleep(0.002)
    assert process.returncode == 130
    frames = json.loads((run / "summary.json").read_text())["sessions"][0]["frames"]
    assert json.loads(max(run.glob("t0/s0/checkpoint/*.json")).read_text())["frame"] == frames > 0


def test_a_worker_that_hangs_dies_with_its_killed_parent(tmp_path):
    spec = blocks("Random", "Faulty", 100, fault="hang", at=1, num_envs=2, stepping="workers")
    with subprocess.Popen(
        command(write_spec(tmp_path, spec), "mine", "train", "--out", tmp_path / "run"), cwd=ROOT
    ) as process:
        wait_for(lambda: list(tmp_path.glob("run/t0/s0/checkpoint/*.json")))
        time.sleep(0.2)
        [child] = psutil.Process(process.pid).children()
        process.kill()
    assert not alive([child])
