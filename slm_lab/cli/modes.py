"""What each mode does, and what it prints."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any, TextIO

from slm_lab.cli.progress import MAX_BODIES, Display
from slm_lab.experiment.session import Session
from slm_lab.experiment.spec import load_spec
from slm_lab.experiment.trial import Trial
from slm_lab.storage.run_folder import RunFolder


def run(
    mode: str,
    file: str,
    name: str,
    overrides: list[tuple[str, Any]],
    variables: dict[str, str],
    out: Path | None,
    json_output: TextIO | None,
) -> str:
    """Run a mode. Returns the text to print, unless the result went to `json_output`."""
    with Display(verbose=mode == "dev") as display:
        spec = load_spec(file, name, overrides, variables)
        if mode == "check":
            with closing(Session(spec)) as session:
                found = inspect(session)
            return json.dumps(found, indent=2) if json_output else describe(found)
        if out:
            RunFolder.check_free(out.expanduser())
        trial = Trial(spec, out, dev=mode == "dev")
        try:
            trial.run(display.follow)
        finally:
            if trial.record and json_output:  # also after a failure, which the summary names
                print(json.dumps(trial.record.summary, indent=2), file=json_output)
    return "" if json_output else _results(trial)


def inspect(session: Session) -> dict[str, Any]:
    """What a spec builds."""
    stepping = {env.e: env.stepping for env in session.envs}
    groups = [
        {
            "bodies": [[group.a, group.e, b] for b in group.slots],
            "agent": session.spec.agent[group.a].name,
            "env": group.env_name,
            "copies": group.copies,
            "stepping": stepping[group.e],
            "observation_space": " ".join(str(group.states.space).split()),
            "action_space": " ".join(str(group.actions.space).split()),
        }
        for group in session.aeb_space.groups
    ]
    agents = [
        {
            "name": settings.name,
            "parameters": sum(p.numel() for p in agent.algorithm.parameters() if p.requires_grad),
            "updates_per_frame": settings.algorithm.updates_per_frame(agent.algorithm.context.rows, settings.episodic),
        }
        for settings, agent in zip(session.spec.agent, session.agents, strict=True)
    ]
    return {"name": session.spec.name, "groups": groups, "agents": agents, "spec": session.spec.to_json()}


def describe(found: dict[str, Any]) -> str:
    lines = ["Resolved spec:", json.dumps({found["name"]: found["spec"]}, indent=2, ensure_ascii=False), ""]
    for group in found["groups"]:
        first, last = tuple(group["bodies"][0]), tuple(group["bodies"][-1])
        lines += [
            f"{f'Body {first}' if first == last else f'Bodies {first} to {last}'}: {group['agent']} in {group['env']}",
            f"  copies        {group['copies']} a body, stepped {group['stepping']}",
            f"  observations  {group['observation_space']}",
            f"  actions       {group['action_space']}",
        ]
    for a, agent in enumerate(found["agents"]):
        rate = agent["updates_per_frame"]
        updates = f"{rate:.4g} updates per frame" if rate else "no fixed number of updates per frame"
        lines.append(f"Agent {a}: {agent['name']}, {agent['parameters']:,} parameters, {updates}")
    return "\n".join([*lines, f"{found['name']} is ready to train."])


def _results(trial: Trial) -> str:
    assert trial.record
    lines = []
    for entry in trial.record.summary["sessions"]:
        frames, seconds, bodies = entry["frames"], entry["train_seconds"], entry["bodies"]
        speed = f"{frames:,} frames in {seconds:.1f} s ({frames / max(seconds, 1e-4):,.0f} a second)"
        lines.append(f"Session {entry['session']}, seed {entry['seed']}: {speed}")
        for body in bodies[:MAX_BODIES]:
            score = f"return {body['eval_return']:.1f} over {body['episodes']} evaluation episodes"
            lines.append(f"  Body {tuple(body['aeb'])}: {score}")
        if len(bodies) > MAX_BODIES:
            lines.append(f"  and {len(bodies) - MAX_BODIES} more bodies")
    return "\n".join([*lines, f"Run folder: {trial.record.path}", f"Learning curve: {trial.record.graph}"])
