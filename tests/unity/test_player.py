"""Starting a player, what it is told, and every way in which it can fail."""

import json
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from slm_lab.env.unity.player import Player
from slm_lab.env.unity.process import find_player
from slm_lab.env.unity.settings import UnitySettings
from slm_lab.spec.errors import RunError, SpecError
from tests.support import ROOT
from tests.unity.standin import build
from tests.unity.support import wait_until

STILL = {"3DBall?team=0": (np.zeros((12, 2)), np.zeros((12, 0)))}


def start(env, shown=False):
    return closing(Player(UnitySettings.parse(env), 5, shown))


def drive(player, steps=0):
    player.reset()
    report = player.receive()
    for _ in range(steps):
        player.step(STILL)
        report = player.receive()
    return report


def test_a_player_is_given_its_settings_and_asked_to_quit(stage):
    parameters = {"mass": 2, "scale": {"uniform": [1, 3]}, "wind": {"gaussian": [0, 0.5]}}
    with start(stage.env(time_scale=7, parameters=parameters)) as player:
        assert len(drive(player, 2)["3DBall?team=0"]) == 12
    (seen,) = stage.players()
    engine = {"resolution": 84, "target_frame_rate": -1, "capture_frame_rate": 60, "time_scale": 7}
    assert seen["told"] == engine | parameters  # and nothing on the analytics channel
    assert {"-nographics", "-batchmode"} < set(seen["argv"])
    assert (seen["seed"], seen["stopped"]) == (5, 400)
    assert not Path(seen["argv"][seen["argv"].index("-logFile") + 1]).parent.exists()


def test_the_server_listens_on_loopback_only(stage):
    with start(stage.env()) as player:
        sockets = [entry for entry in psutil.Process().net_connections() if entry.status == psutil.CONN_LISTEN]
        assert {entry.laddr.ip.removeprefix("::ffff:") for entry in sockets if entry.laddr.port == player.port} == {
            "127.0.0.1"
        }


@pytest.mark.parametrize(
    ("fault", "at", "message"),
    [
        ("exit", "start", "exited with status 3 before it connected"),
        ("exit", "handshake", "exited with status 3 in the middle of the handshake"),
        ("kill", 2, "exited with status 137 during a step"),
        ("quit", 2, "quit during a step"),
    ],
)
def test_a_dead_player_is_reported_at_once_with_its_log(stage, fault, at, message):
    started = time.monotonic()
    with start(stage.env("Balance", "--fault", fault, "--at", at, timeout=60)) as player:
        with pytest.raises(RunError, match=f"(?s)the player {message}.*NullReferenceException at {at}.*Aborting"):
            drive(player, 3)
        assert not stage.survivors()
    assert time.monotonic() - started < 20


@pytest.mark.parametrize("at", ["start", "handshake", 2])
def test_a_hung_player_is_killed_after_the_time_out(stage, at):
    with start(stage.env("Balance", "--fault", "hang", "--at", at, timeout=1)) as player:
        assert wait_until(lambda: any("pid" in seen for seen in stage.players()))  # however slowly it starts
        started = time.monotonic()
        with pytest.raises(RunError, match=f"(?s)was silent for 1 s.*NullReferenceException at {at}"):
            drive(player, 3)
        assert 1 <= time.monotonic() - started < 5
        assert "helper" in stage.players()[0]
        assert not stage.survivors()


def test_a_player_that_will_not_quit_is_killed(stage):
    with start(stage.env("Balance", "--fault", "hang", "--at", "close")) as player:
        drive(player)
        player.close(patience=0.5)
    assert stage.players()[0]["stopped"] == 400
    assert not stage.survivors()


@pytest.mark.parametrize("version", ["2.0.0", "API-13"])
def test_another_protocol_is_refused(stage, version):
    message = f"(?s)speaks version {version} of the ML-Agents protocol, and the lab 1.5.0.*Initialize engine"
    with start(stage.env("Balance", "--version", version)) as player, pytest.raises(RunError, match=message):
        drive(player)


def test_a_signal_is_named_and_the_users_own_log_is_read(stage):
    log = stage.folder / "mine.log"
    stage.player.write_text(f'#!/bin/sh\nseq 1000 > "{log}"\nkill -KILL $$\n')
    with start(stage.env("Balance", "-logfile", log)) as player, pytest.raises(RunError) as caught:
        drive(player)
    first, *tail = str(caught.value).splitlines()
    assert "was killed by signal 9" in first
    assert [int(line) for line in tail] == list(range(981, 1001))


def test_no_player_outlives_a_killed_lab(stage):
    env = stage.env("Balance", "--fault", "hang", "--at", "start")
    code = (
        "import json, sys; from slm_lab.env.unity.player import Player, UnitySettings\n"
        "Player(UnitySettings.parse(json.loads(sys.argv[1])), 0, False).reset()"
    )
    with subprocess.Popen([sys.executable, "-c", code, json.dumps(env)], cwd=ROOT) as lab:
        hung = wait_until(lambda: any("helper" in seen for seen in stage.players()))
        lab.kill()
    assert hung
    assert not stage.survivors()


def test_a_player_that_cannot_run_is_a_mistake_in_the_spec(stage):
    with pytest.raises(SpecError, match=r"name: there is no Unity player at .*absent does not exist"):
        start(stage.env(name=str(stage.folder / "absent")))
    with pytest.raises(SpecError, match="is a folder"):
        start(stage.env(name=str(stage.folder)))
    stage.player.write_bytes(b"MZ, as a Windows build begins")
    with pytest.raises(SpecError, match="Was it built for this system"):
        start(stage.env())
    stage.player.chmod(0o644)
    with pytest.raises(SpecError, match=r"not executable. Run: chmod \+x"):
        start(stage.env())


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("my.apps [1]/Ball.x86_64", "my.apps [1]/Ball.x86_64"),
        ("Ball.x86_64", "Ball"),
        ("Ball.app/Contents/MacOS/Unity Environment", "Ball.app"),
    ],
)
def test_finding_the_executable(tmp_path, monkeypatch, file, name):
    monkeypatch.chdir(tmp_path)
    assert build(tmp_path, file) == find_player(name)


def test_the_editors_port_may_be_taken():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(RunError, match="Is another run using it"):
        start({"kind": "unity", "max_frame": 1, "port": other.getsockname()[1]})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"timescale": 2}, 'timescale: unknown key. Did you mean "time_scale"'),
        ({"time_scale": 101}, "time_scale: should be less than or equal to 100"),
        ({"parameters": {"mass": {"uniform": [2, 1]}}}, "parameters.mass: should be a number, "),
        ({"kwargs": {"mass": 1}}, "kwargs: a Unity player has no constructor"),
        ({"num_envs": 2}, "num_envs: there is only one editor"),
        ({"args": ["-x"]}, "args: the editor is not started by the lab"),
        ({"name": "Ball", "port": 6000}, "port: is only for the editor"),
        ({"name": "Ball", "args": ["--mlagents-port", "6000"]}, "args: cannot have --mlagents-port"),
    ],
)
def test_keys_that_cannot_work(keys, message):
    with pytest.raises(SpecError, match=message):
        UnitySettings.parse({"kind": "unity", "max_frame": 1, **keys})
