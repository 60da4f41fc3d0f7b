"""What was run: the sessions and what qualifies them, the spec and the versions."""

import json
from collections.abc import Iterator
from typing import Literal

from slm_lab.analysis.page import BLANK, Block, Listing, Note, Table, clipped, first_of, number
from slm_lab.analysis.run import Entry, Run

MAX_SESSIONS = 100
MAX_SPEC_LENGTH = 50_000


def remarks(run: Run, key: Literal["caveats", "diagnoses"]) -> Iterator[Block]:
    """One caveat or diagnosis of each kind, with the names of the sessions that have that kind."""
    by_kind: dict[str, list[Entry]] = {}
    for entry in run.sessions if run.spans_environments else run.headline:
        for kind in entry.get(key, {}):
            by_kind.setdefault(kind, []).append(entry)
    for kind, entries in by_kind.items():
        names = clipped(", ".join(f"t{entry['trial']}/s{entry['session']}" for entry in entries), 200)
        yield Note(f"{entries[0][key][kind]} ({names})", warning=True)


def sessions(run: Run) -> Iterator[Block]:
    entries = run.sessions if run.spans_environments else run.trial_sessions
    rows = [
        [
            f"t{entry['trial']}/s{entry['session']}",
            clipped(": ".join(filter(None, [entry.get("status", "finished"), entry.get("error")])), 300),
            str(entry["seed"]),
            *(
                BLANK if entry.get(key) is None else number(entry[key])
                for key in ("frames", "updates", "train_seconds")
            ),
        ]
        for entry in entries[:MAX_SESSIONS]
    ]
    if rows:
        yield Table(["Session", "Status", "Seed", "Frames", "Updates", "Seconds of training"], rows, (0, 1))
        yield from first_of(MAX_SESSIONS, len(entries), "sessions")


def spec(run: Run) -> Iterator[Block]:
    specs = {"spec.json": run.spec} | ({f"t{run.trial}/spec.json": run.trial_spec} if run.search else {})
    for title, content in specs.items():
        yield Listing(title, clipped(json.dumps({run.name: content}, indent=2, ensure_ascii=False), MAX_SPEC_LENGTH))
    versions = run.summary.get("versions", {}) | {"commit": run.summary.get("git_commit")}
    if known := [f"{name} {version}" for name, version in versions.items() if version]:
        yield Note(" · ".join(known))
