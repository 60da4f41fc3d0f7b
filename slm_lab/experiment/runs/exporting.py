"""The `export` mode: a run's policies as files that need no part of the lab."""

import logging
import zlib
from pathlib import Path
from typing import Any

from slm_lab.agent.evolution.tpg.algorithm import TPG
from slm_lab.agent.evolution.tpg.source import to_python
from slm_lab.agent.start import pick_bodies
from slm_lab.experiment.runs.record import summary_of_use
from slm_lab.rollout.export import has_net, to_onnx
from slm_lab.rollout.policy import Policy, distinct_bodies, pick_agent
from slm_lab.space.leaves import OUTLINES
from slm_lab.spec.errors import SpecError
from slm_lab.storage.files import file_stem, write_atomically
from slm_lab.storage.saved_run import SavedRun

log = logging.getLogger(__name__)


def export(
    run: SavedRun, entry: dict[str, Any], checkpoint: str | None, agent: int | None, out: Path | None
) -> dict[str, Any]:
    """A file for each agent of a session, or for each of its bodies' policies where those differ."""
    policy = run.policy(entry, checkpoint)
    agents = policy["agents"] if agent is None else [pick_agent(policy["agents"], agent)]
    usual = len(run.best_trials) == 1 and entry == run.best_session() and checkpoint is None
    origin = "" if usual else f"_t{entry['trial']}s{entry['session']}_{policy['checkpoint']}"
    files, left_out = [], []
    for saved in agents:
        written = _export_agent(saved, out or run.path / "export", origin) if saved["weights"] else []
        files += written
        left_out += [] if written else [saved["settings"]["name"]]
    if not files:
        raise SpecError(f"{' and '.join(left_out)}: there is no net or program graph to export")
    if left_out:
        log.warning("Not exported, for want of a net or a program graph: %s.", ", ".join(left_out))
    picked = {key: entry[key] for key in ("trial", "session")} | {"checkpoint": policy["checkpoint"]}
    return summary_of_use(run, "export", []) | picked | {"files": list(map(str, files))}


def _export_agent(saved: dict[str, Any], folder: Path, origin: str) -> list[Path]:
    bodies, files = distinct_bodies(saved, pick_bodies(saved, None, None)), []
    for packed, index in bodies:
        policy = Policy(saved, packed, index)
        if isinstance(graph := policy.learner, TPG) and graph.Controller is TPG.Controller:
            text = to_python(graph.settings, graph.champion, policy.group, policy.seat_index, policy.episode_seed())
            suffix, content = "py", _stamp(text.encode()) + text.encode()
        elif has_net(policy):
            suffix, content = "onnx", to_onnx(policy)
        else:
            break
        place = f"_e{int(packed['e'])}b{int(packed['slots'][index])}" if len(bodies) > 1 else ""
        file = folder / f"agent{int(saved['a'])}_{file_stem(saved['settings']['name'])}{place}{origin}.{suffix}"
        if file.exists() and not _is_an_export(file):
            raise SpecError(
                f"{file} is no earlier export, or was edited, and is never overwritten. Choose another --out."
            )
        write_atomically(file, content)
        files.append(file)
    return files


def _stamp(code: bytes) -> bytes:
    return b"# Exported by SLM Lab, with the checksum %08x.\n" % zlib.crc32(code)


def _is_an_export(file: Path) -> bool:
    content = file.read_bytes()
    if file.suffix == ".onnx":
        return OUTLINES.encode() in content
    return content.startswith(_stamp(content.partition(b"\n")[2]))
