"""What each mode does."""

import json
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TextIO

from slm_lab.cli import printing
from slm_lab.cli.playing import play_in_terminal
from slm_lab.cli.progress import Display
from slm_lab.cli.request import Request
from slm_lab.experiment.assembly.changes import inherit_env_keys
from slm_lab.experiment.assembly.spec import Spec, load_playback_spec, load_run_spec, load_spec
from slm_lab.experiment.runs.extraction import extract, extract_agents, has_seats
from slm_lab.experiment.runs.footprint import Footprint, sessions_at_once
from slm_lab.experiment.runs.matches import Match, rate
from slm_lab.experiment.runs.playback import Playback, playback_of
from slm_lab.experiment.runs.trial import Trial
from slm_lab.experiment.session.session import BaseSession
from slm_lab.rollout.policy import load_policy
from slm_lab.spec.credentials import find_credentials, masked
from slm_lab.spec.errors import SpecError
from slm_lab.storage.files import as_json, write_atomically
from slm_lab.storage.run_folder import check_free
from slm_lab.storage.saved_run import SavedRun


def run(request: Request, output: TextIO, wants_json: bool) -> None:
    work: Any = None
    try:
        with Display(verbose=request.mode == "dev") as display:
            if request.mode in ("train", "dev", "search"):
                work = _prepare(request)
                result = work.run(display.watch)
            else:
                others = {
                    "check": _check,
                    "report": _report,
                    "extract": _extract,
                    "export": _export,
                    "rate": _rate,
                    "play": _take_a_seat,
                }
                result = others.get(request.mode, _play)(request)
    except BaseException:
        if work and work.record and wants_json:  # the summary names the failure
            summary = work.record.summary
            print(json.dumps(masked(summary, find_credentials(_recorded_spec(summary))), indent=2), file=output)
        raise
    result = masked(result, find_credentials([result.get("spec"), _recorded_spec(result)]))
    print(json.dumps(result, indent=2) if wants_json else printing.describe(request.mode, result), file=output)


def _recorded_spec(summary: dict[str, Any]) -> Any:
    with suppress(KeyError, OSError, ValueError):
        return json.loads((Path(summary["run"]) / "spec.json").read_bytes())


def _given_spec(request: Request) -> Spec | None:
    if not request.spec:
        return None
    return load_spec(*request.spec, request.overrides, request.variables, trust=request.trust)


def _prepare(request: Request) -> Any:
    kind: Any = Trial
    if request.mode == "search":
        from slm_lab.experiment.runs.search.experiment import Experiment

        kind = Experiment
    spec = _given_spec(request)
    if request.run:
        extra = {"fall_back": True} if request.options["checkpoint"] else {}
        return kind.resume(request.run, request.overrides, spec=spec, out=request.out, trust=request.trust, **extra)
    if request.out:
        check_free(request.out)  # before environments are built, which can be slow
    return kind(spec, request.out, **({"dev": True} if request.mode == "dev" else {}))


def _check(request: Request) -> dict[str, Any]:
    spec = _given_spec(request) or load_run_spec(SavedRun(request.run, request.trust), None, request.overrides)
    search, sessions = {}, spec.meta.max_session
    if spec.search:
        from slm_lab.experiment.runs.search.plan import Plan

        plan = Plan(spec)
        search = {"search": {"trials": plan.trials, "parameters": [parameter.name for parameter in plan.parameters]}}
        sessions = plan.sessions
    with closing(BaseSession(spec.replace(search={}), is_sketch=True)) as session, spec.explaining():
        sessions_at_once(session.spec, sessions, Footprint.of(session))
        return printing.inspect(session) | search


def _export(request: Request) -> dict[str, Any]:
    from slm_lab.experiment.runs.exporting import export

    saved, options = SavedRun(request.run, request.trust), request.options
    entry = saved.best_session(options["trial"], options["session"])
    return export(saved, entry, options["checkpoint"], options["agent"], request.out)


def _playback(request: Request, saved: SavedRun, trial: int | None) -> Playback:
    options = request.options
    picked = trial, options["session"]
    entries = saved.sessions(*picked) if request.mode == "eval" else [saved.best_session(*picked)]
    if any(path.split(".")[0] == "agent" for path, _ in request.overrides):
        raise SpecError(
            f"{request.mode} plays the agents as they were saved, so --set can change only env, body and meta"
        )
    against = {"meta.eval_against": options["with"]} if options["with"] else {}
    request.overrides = [*dict(request.overrides, **against).items()]
    if spec := _given_spec(request):
        spec = inherit_env_keys(spec, load_playback_spec(saved, entries[0]["trial"], held_out=False))
    else:
        spec = load_playback_spec(saved, entries[0]["trial"], request.overrides)
    if (options["agent"] or 0) >= len(spec.agent):
        raise SpecError(f"the run has no agent {options['agent']}")
    return playback_of(saved, spec, entries, options["checkpoint"])


def _play(request: Request) -> dict[str, Any]:
    saved, options, out = SavedRun(request.run, request.trust), request.options, request.out
    if request.mode == "enjoy":
        playback = _playback(request, saved, options["trial"])
        result = playback.enjoy(options["episodes"], options["seed"], options["video"], out)
    else:
        if out:
            check_free(out)
        trials = saved.best_trials if options["trial"] is None else [options["trial"]]
        asked = options["episodes"], options["seed"], bool(options["with"])
        results = [_playback(request, saved, trial).evaluate(*asked) for trial in trials]
        result = results[0] | {"sessions": [entry for of_trial in results for entry in of_trial["sessions"]]}
    for entry in result["sessions"]:
        entry["bodies"] = [body for body in entry["bodies"] if options["agent"] in (None, body["aeb"][0])]
    if out and request.mode == "eval":
        write_atomically(out / "summary.json", as_json(result))
    return result


def _match(request: Request) -> Match:
    saved, options = SavedRun(request.run, request.trust), request.options
    entry = saved.best_session(options["trial"], options["session"])
    return Match(saved, entry, load_playback_spec(saved, entry["trial"], request.overrides), options["seed"])


def _rate(request: Request) -> dict[str, Any]:
    return rate(_match(request), request.options["with"] or [], request.options["episodes"], request.out)


def _take_a_seat(request: Request) -> dict[str, Any]:
    return play_in_terminal(
        _match(request), request.options["seat"], request.options["checkpoint"], request.options["episodes"]
    )


def _extract(request: Request) -> dict[str, Any]:
    options, spec = request.options, _given_spec(request)
    policy: Any = options["policy"]
    amount = request.out, options["episodes"], options["frames"], options["seed"]
    saved = SavedRun(request.run, request.trust) if request.run else None
    if saved:
        entry = saved.best_session(options["trial"], options["session"])
        spec = spec or load_playback_spec(saved, entry["trial"], request.overrides, held_out=False)
    assert spec
    is_seated = has_seats(spec)
    if is_seated and (policy or options["agent"] is not None):
        raise SpecError("here every agent plays its own seats, and each is recorded. Leave out --policy and --agent.")
    if saved and is_seated:
        return extract_agents(spec, saved.policy(entry, options["checkpoint"])["agents"], *amount)
    if saved and not policy:
        picked = entry["trial"], entry["session"], options["agent"]
        policy = load_policy(saved.path, *picked, checkpoint=options["checkpoint"], trust=request.trust)
    elif request.trust and policy and policy.is_dir():
        policy = load_policy(policy, trust=True)
    if policy or (not is_seated and spec.agent[0].algorithm.name == "Random"):
        return extract(spec, policy, *amount)
    for name in (agent.algorithm.name for agent in spec.agent if agent.learns):
        raise SpecError(f"{name} has learned nothing yet. Use extract@RUN, --policy FILE, or the algorithm Random.")
    return extract_agents(spec, [], *amount)


def _report(request: Request) -> dict[str, Any]:
    from slm_lab.analysis.report import write_report

    saved, out = SavedRun(request.run, request.trust), request.out
    others: list[Path] = [SavedRun(other).path for other in request.options["with"] or ()]
    if out and out.resolve() != saved.path.resolve() and (out / "spec.json").exists():
        raise SpecError(f"{out} is another run, and a run is never overwritten. Choose another --out.")
    return saved.summary | {"report": str(write_report(saved.path, others, out))}
