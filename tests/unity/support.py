"""Specs for the stand-in player, and reading what it recorded."""

import csv
import json
import socket
import time
from contextlib import closing, contextmanager

import psutil

from slm_lab.experiment.session.training import Training
from tests.support import blocks, session_of
from tests.unity.standin import build


class Stage:
    """A folder with a stand-in executable, and the ledger of each player that has run."""

    def __init__(self, folder):
        self.folder, self.player, self.ledger = folder, build(folder), folder / "ledger"
        self.ledger.mkdir()

    def env(self, scene="Balance", *args, **keys):
        args = ["--scene", scene, "--ledger", str(self.ledger), *map(str, args)]
        return {"kind": "unity", "name": str(self.player), "args": args, "max_frame": 100, **keys}

    def script(self, steps, behaviours=None, **keys):
        path = self.folder / "script.json"
        path.write_text(json.dumps({"steps": steps, "behaviours": behaviours or {"One": {"continuous": 1}}}))
        return self.env("Script", "--source", path, **{"max_frame": len(steps) - 1, **keys})

    def players(self):
        """For each launch, in order: its notes in one dict, with its `steps` in a list."""
        players = []
        for path in sorted(self.ledger.iterdir()):
            entries = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
            notes = {key: value for entry in entries if "step" not in entry for key, value in entry.items()}
            players.append(notes | {"steps": [entry for entry in entries if "step" in entry]})
        return players

    def survivors(self):
        """The players and their helpers that still run, after a moment for signals to arrive."""
        pids = [player[key] for player in self.players() for key in ("pid", "helper") if key in player]
        wait_until(lambda: not any(map(is_running, pids)), 3)
        return list(filter(is_running, pids))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def spec_of(env, algorithm="Random", **others):
    return blocks(algorithm, frames=env["max_frame"], **others) | {"env": env}


def episodes_sent(player):
    """The episodes in a ledger: behaviour, last step, decisions, return, whether it terminated, and id."""
    running, finished = {}, []
    for step in player["steps"]:
        running = running if step["step"] else {}
        for name, id, reward, done, interrupted in sorted(step["sent"], key=lambda sent: not sent[3]):
            decisions, total = running.pop(id, (0, 0.0))
            if done:
                finished.append((name, step["step"], decisions, total + reward, not interrupted, id))
            else:
                running[id] = decisions + 1, total + reward
    return finished


def episodes_logged(session):
    """The same, from the lab's `episodes.csv`, with b in place of the id."""
    seats = {body.aeb: body.seat for body in session.aeb_space.bodies}
    logged = []
    for row in csv.DictReader((session.out / "episodes.csv").read_text().splitlines()):
        a, e, b, frame, length = (int(row[key]) for key in ("a", "e", "b", "frame", "length"))
        logged.append((seats[a, e, b], frame, length, float(row["total_reward"]), row["terminated"] == "True", b))
    return logged


@contextmanager
def started(spec):
    with closing(session_of(spec)) as session:
        session.loop.reset(session.seed)
        yield session


def trained(spec, folder):
    """A session that has trained, or resumed, in this folder. Unlike `run`, it makes no baseline and no report."""
    folder.mkdir(exist_ok=True)
    with closing(session_of(spec, folder)) as session:
        list(Training(session, folder).steps())
    return session


def transitions(session):
    """Tick to the end of the budget. Returns a dict for each transition, with the `b` of its body."""
    steps = []
    while not session.clocks[0].spent:
        session.loop.tick()
        for body in session.aeb_space.bodies:
            columns = body.transitions or {"row": ()}
            for index in range(len(columns["row"])):
                steps.append({name: column[index] for name, column in columns.items()} | {"b": body.aeb[2]})
    return steps
