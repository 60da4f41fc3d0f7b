"""The `export` mode: a run's policies as ONNX files."""

from pathlib import Path
from typing import Any

from slm_lab.agent.start import pick_bodies
from slm_lab.experiment.runs.record import summary_of_use
from slm_lab.rollout.export import to_onnx
from slm_lab.rollout.policy import Policy, distinct_bodies, pick_agent
from slm_lab.space.leaves import OUTLINES
from slm_lab.spec.errors import SpecError
from slm_lab.storage.files import file_stem, write_atomically
from slm_lab.storage.saved_run import SavedRun


def export(
    run: SavedRun, entry: dict[str, Any], checkpoint: str | None, agent: int | None, out: Path | None
) -> dict[str, Any]:
    """A file for each agent of a session, or for each of its bodies' policies where those differ."""
    policy, files = run.policy(entry, checkpoint), []
    agents = policy["agents"] if agent is None else [pick_agent(policy["agents"], agent)]
    if not (learners := [saved for saved in agents if saved["settings"]["net"]]):
        raise SpecError(f"{agents[0]['settings']['algorithm']['name']} has no net to export")
    usual = len(run.best_trials) == 1 and entry == run.best_session() and checkpoint is None
    origin = "" if usual else f"_t{entry['trial']}s{entry['session']}_{policy['checkpoint']}"
    folder = out or run.path / "export"
    for saved in learners:
        bodies = distinct_bodies(saved, pick_bodies(saved, None, None))
        for packed, index in bodies:
            name = file_stem(saved["settings"]["name"])
            place = f"_e{int(packed['e'])}b{int(packed['slots'][index])}" if len(bodies) > 1 else ""
            files.append(folder / f"agent{int(saved['a'])}_{name}{place}{origin}.onnx")
            if files[-1].exists() and OUTLINES.encode() not in files[-1].read_bytes():
                raise SpecError(f"{files[-1]} is no earlier export, and is never overwritten. Choose another --out.")
            write_atomically(files[-1], to_onnx(Policy(saved, packed, index)))
    picked = {key: entry[key] for key in ("trial", "session")} | {"checkpoint": policy["checkpoint"]}
    return summary_of_use(run, "export", []) | picked | {"files": list(map(str, files))}
