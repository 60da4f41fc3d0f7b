"""What each mode prints."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from slm_lab.experiment.assembly.resolve import learner_rows
from slm_lab.experiment.session.progress import MAX_BODIES
from slm_lab.experiment.session.session import BaseSession
from slm_lab.space.logs import SUCCESS

_MOST_GROUPS = 200


def inspect(session: BaseSession) -> dict[str, Any]:
    """What a spec builds."""
    spec = session.spec
    one_line = cache(lambda codec: " ".join(str(codec.space).split()))
    groups = [
        {
            "bodies": [[group.a, group.e, b] for b in group.slots],
            "seats": list(group.seats),
            "open_seats": session.envs[group.e].open_seats,
            "agent": spec.agent[group.a].name,
            "env": group.env_name,
            "copies": group.copies,
            "stepping": session.driver.stepping(group.e),
            "observation_space": one_line(group.states),
            "action_space": one_line(group.actions),
        }
        for group in session.aeb_space.groups
    ]
    agents = [
        {
            "name": settings.name,
            "parameters": agent.algorithm.count_parameters(),
            "candidates": session.driver.candidates(agent.a),
            "share_weights": settings.share_weights,
            "frozen": settings.frozen,
            "updates_per_frame": None
            if settings.frozen
            else settings.algorithm.updates_per_frame(learner_rows(spec, agent.groups), settings.episodic),
        }
        for settings, agent in zip(spec.agent, session.agents, strict=True)
    ]
    chosen = [{"key": spec.spell(path), **choice._asdict()} for path, choice in spec.choices.items()]
    return {"name": spec.name, "groups": groups, "agents": agents, "chosen": chosen, "spec": spec.to_json()}


def _dataset(dataset: dict[str, Any], root: str) -> str:
    totals = f"{dataset['episodes']:,} episodes, {dataset['frames']:,} frames, mean return {dataset['mean_return']:.1f}"
    return f"{totals}\nDataset: {dataset['dataset_id']}, with MINARI_DATASETS_PATH={root}"


def describe(mode: str, result: dict[str, Any]) -> str:
    if mode == "check":
        return "\n".join(_built(result))
    if mode == "extract":
        return "\n".join(_dataset(dataset, result["out"]) for dataset in result["datasets"])
    if mode == "rate":
        rows = [
            f"{row['rating']:z7,.0f}  ({row['low']:z,.0f} to {row['high']:z,.0f})  {row['player']}"
            for row in result["ratings"]
        ]
        return "\n".join([*rows, *(f"Wrote {file}" for file in result["files"])])
    if mode == "play":
        return "You won {won}, drew {drawn} and lost {lost}.".format(**result)
    if mode == "report":
        return f"Report: {result['report']}"
    entries = result["sessions"]
    several = len({entry["trial"] for entry in entries}) > 1
    lines = _winner(result) if mode == "search" else [line for entry in entries for line in _session(entry, several)]
    lines += [f"Wrote {file}" for file in result.get("files", ())]
    if mode in ("train", "dev", "search"):
        report = Path(result["run"]) / "report.html"
        lines += [f"Run folder: {result['run']}", *([f"Report: {report}"] if report.exists() else [])]
    return "\n".join(lines)


def describe_population(figures: Mapping[str, Any]) -> str:
    if figures["extinct"]:
        return f"extinct after {figures['lives']:,} lives, so there is no policy score"
    score = "" if figures["policy_score"] is None else f", policy score {figures['policy_score']:.3f}"
    return f"population {figures['population']:,}, generation {figures['generation']:.1f}{score}"


def _built(found: dict[str, Any]) -> list[str]:
    lines = ["Resolved spec:", json.dumps({found["name"]: found["spec"]}, indent=2, ensure_ascii=False), ""]
    if chosen := found["chosen"][:_MOST_GROUPS]:
        reasons = [f"  {choice['key']} = {json.dumps(choice['value'])}: {choice['reason']}" for choice in chosen]
        lines += ["Chosen for this task, as the spec leaves them open:", *reasons, ""]
    for group in found["groups"][:_MOST_GROUPS]:
        first, last = tuple(group["bodies"][0]), tuple(group["bodies"][-1])
        is_alone = len(found["groups"]) == 1 and first == last and not group["open_seats"]
        bodies = "" if is_alone else f"Body {first}: " if first == last else f"Bodies {first} to {last}: "
        lines.append(f"{bodies}{group['agent']} in {group['env']}")
        seated = [f"{seat} {tuple(body)}" for seat, body in zip(group["seats"], group["bodies"], strict=False)]
        more = [f"{len(seated) - MAX_BODIES} more"] * (len(seated) > MAX_BODIES) + ["any that come later"] * group[
            "open_seats"
        ]
        if seated or more:
            lines.append(f"  seats         {', '.join(seated[:MAX_BODIES] + more)}")
        lines += [
            f"  copies        {group['copies']}{' a body' * (not is_alone)}, stepped {group['stepping']}",
            f"  observations  {group['observation_space']}",
            f"  actions       {group['action_space']}",
        ]
    if (more_groups := len(found["groups"]) - _MOST_GROUPS) > 0:
        lines.append(f"and {more_groups:,} more groups of bodies, which --json lists")
    for a, agent in enumerate(found["agents"]):
        rate = agent["updates_per_frame"]
        updates = f"{rate:.4g} updates per frame" if rate else "no fixed number of updates per frame"
        owners = "" if agent["share_weights"] else " over all its bodies"
        size = f"{agent['parameters']:,} parameters{owners}"
        if agent["candidates"]:
            size, updates = f"{agent['candidates']:,} candidates in the first generation", "an update a generation"
        lines.append(f"Agent {a}: {agent['name']}, {size}, {'frozen' if agent['frozen'] else updates}")
    if search := found.get("search"):
        lines.append(f"Search: {search['trials']:,} trials over {', '.join(search['parameters'])}")
    return [*lines, f"{found['name']} is ready to train."]


def _session(entry: dict[str, Any], names_trial: bool) -> list[str]:
    frames, seconds, bodies = entry["frames"], entry["train_seconds"], entry["bodies"]
    about = f"{frames:,} frames in {seconds:.1f} s ({frames / max(seconds, 1e-4):,.0f} a second)"
    if "checkpoint" in entry:
        about = f"its {entry['checkpoint']} policy, from frame {entry['checkpoint_frame']:,}"
    trial = f"Trial {entry['trial']}, session" if names_trial else "Session"
    lines = [f"{trial} {entry['session']}, seed {entry['seed']}: {about}"]
    lines[0] += f", scored against {', '.join(entry['against'])}" if entry.get("against") else ""
    if "extinct" in entry:
        return [*lines, f"  {describe_population(entry).capitalize()}"]
    for body in bodies[:MAX_BODIES]:
        score = "it took no part in the evaluation"
        if body["eval_return"] is not None:
            score = f"return {body['eval_return']:.1f} over {body['episodes']} evaluation episodes"
        score += "".join(f", {_metric(name, value)}" for name, value in body.get("metrics", {}).items())
        who = f"Body {tuple(body['aeb'])}" + (f", {body['seat']}" if "seat" in body else "")
        is_alone = len(bodies) == 1 and not any(body["aeb"])
        lines.append(f"  {score[0].upper()}{score[1:]}" if is_alone else f"  {who}: {score}")
    lines += [f"  and {len(bodies) - MAX_BODIES} more bodies"] * (len(bodies) > MAX_BODIES)
    return lines + _other_checkpoint(entry)


def _metric(name: str, value: float | None) -> str:
    if value is None:
        return f"no {name}"
    return f"success rate {value:.0%}" if name == SUCCESS else f"{name} {value:.6g}"


def _other_checkpoint(entry: dict[str, Any]) -> list[str]:
    """Where the best policy is not the last, a score of the one comes with that of the other."""
    best = entry.get("best")
    if not best or best["frame"] == entry["frames"]:
        return []
    if "checkpoint" not in entry:
        return [f"  That is the last policy. The best, from frame {best['frame']:,}, scored {best['score']:.1f}."]
    if entry["checkpoint"] == "best" and entry.get("last_score") is not None:
        return [
            f"  The report's return, {entry['last_score']:.1f}, is the last policy's. Pick it with --checkpoint last."
        ]
    return []


def _winner(summary: dict[str, Any]) -> list[str]:
    search, run = summary["search"], Path(summary["run"])
    fresh = [entry for entry in summary["sessions"] if entry["trial"] == search["best_trial"] and entry["confirmation"]]
    confirmed = f"on {len(fresh)} fresh seeds" if search["best_confirmed"] else "unconfirmed"
    best = f"Best: trial {search['best_trial']}, with {search['objective']} {search['best_value']:.6g} ({confirmed})"
    tables = []
    if count := len(search.get("environments", ())):
        trials = f"trials {search['best_trial']} to {search['best_trial'] + count - 1}"
        best = (
            f"Best on all {count} environments: {trials}, with normalised IQM {search['best_value']:.3g} ({confirmed})"
        )
        tables = [f"Table: {run / 'comparison.csv'}, and beside it comparison.tex and aggregate.csv"]
    return [
        best,
        *(f"  {name} = {json.dumps(value, ensure_ascii=False)}" for name, value in search["best_parameters"].items()),
        *tables,
        f"Trials: {run / 'trials.csv'}",
        f"Best spec: {run / 'best_spec.json'}",
    ]
