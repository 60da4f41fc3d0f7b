"""Run folders with chosen numbers in them, and a reader for the page."""

import json
from collections import defaultdict
from html.parser import HTMLParser

import numpy as np
import pandas as pd


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(path, index=False)


def write_session(path, returns, trial=0, session=0, seats=None, **entry):
    """`returns` has a curve for each (a, e, b), or is the only body's: an evaluation each 100 frames and 10 updates."""
    curves = returns if isinstance(returns, dict) else {(0, 0, 0): returns}
    rows = [
        {"a": a, "e": e, "b": b, "frame": 100 * n, "episodes": 10, "total_reward": value, "opt_step": 10 * n}
        for (a, e, b), curve in curves.items()
        for n, value in enumerate(curve, start=1)
    ]
    if rows:
        folder = path / f"t{trial}" / f"s{session}"
        write_csv(folder / "eval.csv", rows)
        logged = pd.DataFrame(rows).eval("total_reward_ma = total_reward / 2\nloss = 1 / frame\nlr = 0.001")
        write_csv(folder / "train.csv", logged.drop(columns="episodes"))
    bodies = [
        {"aeb": aeb, "eval_return": curve[-1] if curve else None} | ({"seat": seats[aeb[2]]} if seats else {})
        for aeb, curve in curves.items()
    ]
    ids = {"trial": trial, "session": session, "seed": 70 + session}
    return ids | {"status": "finished", "frames": 300, "bodies": bodies} | entry


def write_summary(path, sessions, name="demo", agent=None, env=None, baseline=None, **summary):
    path.mkdir(parents=True, exist_ok=True)
    spec = {
        "agent": {"algorithm": {"name": "PPO"}} | (agent or {"name": "PPO"}),
        "env": env or {"name": "Pole"},
        "meta": {},
    }
    (path / "spec.json").write_text(json.dumps({name: spec}))
    (path / "summary.json").write_text(json.dumps({"format": 2, "status": "finished", "sessions": sessions} | summary))
    for entry in sessions if baseline is not None else ():
        rows = [dict(zip("aeb", body["aeb"], strict=True), total_reward=baseline) for body in entry["bodies"]]
        write_csv(path / f"t{entry['trial']}" / "baseline.csv", rows)
    return path


def write_run(path, seeds, seats=None, **settings):
    sessions = [write_session(path, returns, session=k, seats=seats) for k, returns in enumerate(seeds)]
    return write_summary(path, sessions, **settings)


def planted_trials(count=40):
    """`lr` decides the value, and is best at 0.001. The other parameters do nothing."""
    generator = np.random.default_rng(1)
    lr = 10 ** generator.uniform(-5, -1, count)
    columns = {"trial": range(count), "state": "complete", "value": 400 - 90 * (np.log10(lr) + 3) ** 2}
    columns |= {"confirmed_value": np.nan, "sessions": 1, "frames": 300, "error": "", "agent.net.optim_spec.lr": lr}
    columns["agent.algorithm.gamma"] = generator.uniform(0.9, 1, count)
    columns["agent.net.hid_layers"] = generator.choice(["[64, 64]", "[256]", "null"], count)
    return pd.DataFrame(columns).sort_values("value", ascending=False, ignore_index=True)


def write_search(path, trials, confirmations=(), direction="maximize", **settings):
    """The first row of `trials` wins, with a session on a fresh seed for each of the `confirmations`."""
    best = int(trials["trial"][0])
    scored = trials.dropna(subset="value")
    sessions = [write_session(path, [0, value], n) for n, value in zip(scored["trial"], scored["value"], strict=True)]
    sessions += [write_session(path, [0, v], best, k, confirmation=True) for k, v in enumerate(confirmations, start=1)]
    write_csv(path / "trials.csv", trials)
    search = {"objective": "total_reward", "direction": direction, "parameters": list(trials.columns[7:])}
    search |= {"log_scale": ["agent.net.optim_spec.lr"], "best_trial": best}
    return write_summary(path, sessions, mode="search", search=search, **settings)


class Page(HTMLParser):
    """A report's tags, and by section its text, tile values and table rows."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self._section, self._tag = [], [], "header", ""
        self.text, self.tiles, self.rows = defaultdict(str), defaultdict(list), defaultdict(list)
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self._tag = tag
        self.links += [value for key, value in attrs if key in ("src", "href")]
        if tag == "section":
            self._section = dict(attrs)["id"]
        if tag == "tr":
            self.rows[self._section].append([])

    def handle_endtag(self, tag):
        self._tag = ""

    def handle_data(self, data):
        self.text[self._section] += data
        if self._tag == "b":
            self.tiles[self._section].append(data)
        if self._tag == "td":
            self.rows[self._section][-1].append(data)
