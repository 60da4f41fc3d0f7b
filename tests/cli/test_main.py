import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
from importlib.metadata import version

import imageio.v3 as imageio
import psutil
import pytest

from tests.support import ROOT, blocks, command, run_cli, write_spec

DEMO = "demo.json", "ppo_cartpole"


def test_the_demo_solves_cartpole_from_any_folder(tmp_path):
    done = run_cli(*DEMO, "train", "--set", "meta.seed=0", "--json", cwd=tmp_path)
    [folder] = (tmp_path / "data").glob("ppo_cartpole_*")
    summary = json.loads(done.stdout)
    assert summary == json.loads((folder / "summary.json").read_text())
    assert summary["sessions"][0]["bodies"][0]["eval_return"] >= 475
    assert "of 100,000" in done.stderr
    assert "\x1b" not in done.stderr


def test_help_does_not_load_the_lab():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *command("--help")[1:]], capture_output=True, text=True, check=True
    )
    assert "--set PATH=VALUE" in done.stdout
    assert "torch" not in done.stderr


def test_the_version_is_printed():
    assert run_cli("--version").stdout == f"slm-lab {version('slm-lab')}\n"


def test_check_describes_the_run_and_writes_nothing(tmp_path):
    done = run_cli(*DEMO, "check", "--set", "body.num=3", cwd=tmp_path)
    for text in (
        "Bodies (0, 0, 0) to (0, 0, 2): PPO in CartPole-v1",
        "Discrete(2)",
        "0.03922 updates per frame",
        '"lam": 0.95',
    ):
        assert text in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (*DEMO, "train", "--set", "agent.algorithm.gama=1"),
            'agent.algorithm.gama: unknown key. Did you mean "gamma"?',
        ),
        ((*DEMO, "train", "--set", "env.name=Nope-v0"), 'env.name: unknown environment "Nope-v0"'),
        (
            ("classic.json", "dqn_cartpole", "train", "--set", "env.name=Pendulum-v1"),
            "DQN needs a Discrete action space",
        ),
        (("dmeo.json", "ppo_cartpole", "train"), 'Did you mean "demo.json"?'),
        ((*DEMO, "trian"), 'Did you mean "train"?'),
        ((*DEMO, "train", "--set", "oops"), "--set takes NAME=VALUE"),
        (DEMO, "expected [SPEC_FILE SPEC_NAME] MODE"),
        (("demo.json", "check"), "as in: demo.json ppo_cartpole check\n  The file's specs: ppo_cartpole."),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2(arguments, message, tmp_path):
    done = run_cli(*arguments, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr
    assert len(done.stderr.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "message", "traceback"),
    [("reward:nan", "frame 7: the reward is nan", False), ("raise", "the physics broke", True)],
)
def test_a_failed_run_has_status_1_and_a_traceback_only_for_the_users_code(fault, message, traceback, tmp_path):
    done = run_cli(write_spec(tmp_path, blocks(env="Faulty", fault=fault)), "mine", "train", "--out", tmp_path / "run")
    assert done.returncode == 1
    assert message in done.stderr
    assert ("Traceback" in done.stderr) == traceback


def test_a_module_in_the_current_folder_may_print_and_a_name_stays_text(tmp_path):
    (tmp_path / "my_env.py").write_text(
        "import gymnasium, os\ndef make():\n os.write(1, b'hi')\n return gymnasium.make('CartPole-v1')"
    )
    spec, name = blocks(frames=10), r"../$\frac [red]é"
    spec["env"]["name"] = "my_env:make"
    done = run_cli(write_spec(tmp_path, spec, name), name, "train", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["name"] == name
    assert name in done.stderr
    assert len(list(tmp_path.glob("data/*/graph/learning_curve.png"))) == 1


def test_dev_without_a_display_writes_a_gif(tmp_path):
    environment = {key: value for key, value in os.environ.items() if "DISPLAY" not in key}
    done = run_cli(
        *DEMO, "dev", "--set", "env.max_frame=300", "--set", "meta.max_session=3", "--out", tmp_path, env=environment
    )
    assert "grad_norm" in done.stderr
    assert len(json.loads((tmp_path / "summary.json").read_text())["sessions"]) == 1
    assert len(imageio.imread(tmp_path / "dev.gif", index=None)) > 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_saves_if_it_can_and_leaves_no_child(number, tmp_path):
    spec = blocks("DQN", "Slow", 10**7, num_envs=2, stepping="workers", meta={"log_frequency": 50})
    log = tmp_path / "run" / "t0" / "s0" / "train.csv"
    arguments = command(write_spec(tmp_path, spec), "mine", "train", "--out", tmp_path / "run")
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (log.exists() and len(log.read_text().splitlines()) > 2):
            time.sleep(0.05)
        [child] = psutil.Process(process.pid).children()
        process.send_signal(number)
        status = process.wait(30)
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs([child], timeout=5)[1])
    if number != signal.SIGKILL:
        assert status == 130
        assert json.loads((tmp_path / "run" / "summary.json").read_text())["status"] == "interrupted"
        assert (log.parent / "checkpoint" / "last.safetensors").exists()


def test_a_terminal_gets_a_live_display(tmp_path):
    near, far = pty.openpty()
    arguments = command(*DEMO, "train", "--set", "env.max_frame=500", "--out", tmp_path)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=far, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(far)
        shown = b""
        with contextlib.suppress(OSError):  # reading fails once the terminal closes
            while chunk := os.read(near, 4096):
                shown += chunk
        os.close(near)
        assert b"Report:" in process.stdout.read()
    assert b"\x1b[" in shown
    assert b"of 500 frames" in shown
