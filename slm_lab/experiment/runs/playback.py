"""Using a run's saved policies: scoring and showing them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, cast

import numpy as np
import pydash

from slm_lab.agent.context import UnforeseenError
from slm_lab.compute.threads import torch_settings
from slm_lab.env.base import Purpose
from slm_lab.env.habitat import Habitat
from slm_lab.experiment.assembly.changes import check_changes
from slm_lab.experiment.assembly.spec import Spec, load_playback_spec
from slm_lab.experiment.runs.record import summary_of_use
from slm_lab.experiment.session.caveats import Caveats
from slm_lab.experiment.session.drivers.ticks import Driver
from slm_lab.experiment.session.drivers.world import Visit, WorldDriver
from slm_lab.experiment.session.parts import evaluation_rules, with_opponents, with_settled_envs
from slm_lab.experiment.session.resuming import saved_starts
from slm_lab.experiment.session.session import BaseSession, driver_for
from slm_lab.rollout.allowance import EVAL_MAX_T, Allowance
from slm_lab.rollout.evaluation import Evaluator, score_bodies
from slm_lab.rollout.rotation import RotatingEvaluator
from slm_lab.rollout.saved_agent import unpack_agent, weights_sha256
from slm_lab.rollout.video import check_video_path, has_display, record
from slm_lab.space.logs import episode_metrics, given_keys
from slm_lab.space.rows import Columns
from slm_lab.space.seeds import derive_seed
from slm_lab.spec.errors import RunError, SpecError, under
from slm_lab.storage.saved_run import SavedRun, session_path
from slm_lab.workers.process import usable_cores
from slm_lab.workers.warned import show_warnings_once

log = logging.getLogger(__name__)

Play = Callable[[Evaluator, int, int], Columns]  # given the evaluator, its environment's `e` and a seed


class Playback:
    """Some sessions of a run, in the environments of `spec`. Nothing here changes the run's own files."""

    def __init__(self, run: SavedRun, spec: Spec, entries: list[dict[str, Any]], checkpoint: str | None) -> None:
        self._run, self._spec, self._entries, self._checkpoint = run, spec, entries, checkpoint
        self.episodes: list[Columns] = []  # those that it has played, in a block for each session and environment

    def evaluate(self, episodes: int | None, seed: int | None, rotates: bool = False) -> dict[str, Any]:
        """Scores on fresh episodes, in the shape of a summary. With one `seed`, all sessions get the same episodes.

        If it `rotates`, each learner also meets the opponents on the other sides of a game, where its spaces allow.
        """
        episodes = episodes or self._spec.meta.final_eval_episodes or self._spec.meta.eval_episodes
        return self._play("eval", episodes, seed, None, _run, rotates)

    def enjoy(self, episodes: int | None, seed: int | None, video: Path | None, out: Path | None) -> dict[str, Any]:
        """Show episodes in a window, or record them. With no display and no `video`, that is a new GIF in `out`."""
        if video is None and has_display():
            return self._show(episodes, seed)
        names = ((out or self._run.path) / f"enjoy{f'_{number}' if number > 1 else ''}.gif" for number in count(1))
        path = video or next(name for name in names if not name.exists())
        check_video_path(path)
        return self._record(episodes, seed, path)

    def _show(self, episodes: int | None, seed: int | None) -> dict[str, Any]:
        return self._play("enjoy", episodes or 3, seed, "human", _run)

    def _record(self, episodes: int | None, seed: int | None, path: Path) -> dict[str, Any]:
        files = []

        def play(evaluator: Evaluator, e: int, own_seed: int) -> Columns:
            files.append(path.with_stem(f"{path.stem}_e{e}") if e else path)
            if (played := record(evaluator, own_seed, files[-1])) is None:
                raise RunError(f"{self._spec.env[e].name} draws no pictures, so there is nothing to record")
            return played

        return self._play("enjoy", episodes or 1, seed, "rgb_array", play) | {"files": list(map(str, files))}

    def _play(
        self, mode: str, episodes: int, seed: int | None, render_mode: str | None, play: Play, rotates: bool = False
    ) -> dict[str, Any]:
        show_warnings_once()
        spec, sessions = self._spec.replace(env=[env.for_evaluation() for env in self._spec.env]), []
        for entry in self._entries:
            policy = self._run.policy(entry, self._checkpoint)
            if len(policy["agents"]) != len(spec.agent):
                raise SpecError(f"the run has {len(policy['agents'])} agents, and the spec {len(spec.agent)}")
            own_seed = derive_seed(entry["seed"] if seed is None else seed, "playback")
            bodies: list[dict[str, Any]] = []
            known = {tuple(body["aeb"]): pydash.omit(body, "metrics") for body in entry["bodies"]}
            caveats = Caveats()
            with torch_settings(entry["threads"]), spec.explaining():
                kept = saved_starts(session_path(self._run.path, entry["trial"], entry["session"]))
                opponents = with_opponents(spec, kept or {}, self._run.trust)
                spec = with_settled_envs(spec, dict(enumerate(policy["agents"])))
                algorithms = [unpack_agent(saved, traces=spec.meta.trace is not False) for saved in policy["agents"]]
                for e, (settings, seating) in enumerate(zip(spec.env, spec.seatings(), strict=True)):
                    processes = spec.meta.workers or usable_cores()
                    purpose = Purpose(1, derive_seed(own_seed, e), True, processes, render_mode, mode == "enjoy")
                    max_t = spec.meta.eval_max_t or settings.step_limit() or EVAL_MAX_T
                    rules = evaluation_rules(spec, e, opponents)
                    kind = RotatingEvaluator if rotates and rules.lineups else Evaluator
                    evaluator = kind(algorithms, settings, e, seating, purpose, episodes, Allowance(max_t), rules)
                    with closing(evaluator), under("env", e), _as_mistake():
                        if isinstance(evaluator, RotatingEvaluator):
                            learners = {a: saved for a, saved in enumerate(policy["agents"]) if spec.agent[a].learns}
                            known |= {(a, e, b): {"seat": seat} for (a, b), seat in evaluator.rotate(learners).items()}
                        played = play(evaluator, e, derive_seed(own_seed, "play", e))
                    bodies += score_bodies(e, played, settings.info_columns)
                    self._keep(e, played, settings.info_columns)
                    if not render_mode:
                        caveats.note_evaluation(evaluator)
            bodies = [known.get(tuple(body["aeb"]), {}) | body for body in sorted(bodies, key=lambda body: body["aeb"])]
            news = {"checkpoint": policy["checkpoint"], "checkpoint_frame": policy["frame"], "bodies": bodies}
            news["weights_sha256"] = weights_sha256([saved["weights"] for saved in policy["agents"]])
            news |= {"caveats": caveats.texts, "last_score": entry["score"], "against": spec.meta.eval_against}
            sessions.append(pydash.omit(entry, "score") | news)
        return summary_of_use(self._run, mode, sessions)

    def _keep(self, e: int, played: Columns, info_columns: list[str]) -> None:
        metrics = episode_metrics(played, info_columns)
        if unseen := [name for name in info_columns if name not in given_keys(played, info_columns)]:
            log.warning("No episode's info had these info_keys: %s.", ", ".join(unseen))
        place = {"a": played["a"], "e": np.full(len(played["a"]), e), "b": played["b"]}
        ends = {"total_reward": played["total_reward"], "length": played["length"].astype(int)}
        self.episodes.append(place | ends | {"terminated": played["terminated"]} | metrics)


class _WorldPlayback(Playback):
    """A persistent world has no episodes to play. It goes on from where it stands."""

    def evaluate(self, episodes: int | None, seed: int | None, rotates: bool = False) -> dict[str, Any]:
        self._require_own_world(episodes, seed)
        log.info("An ecology plays no evaluation. These are the policy scores at which its sessions stand.")
        return summary_of_use(self._run, "eval", self._entries)

    def _show(self, episodes: int | None, seed: int | None) -> dict[str, Any]:
        self._require_own_world(episodes, seed)
        return self._visit(lambda visit: visit.run(0, on_tick=lambda env: cast(Habitat, env).show()))

    def _record(self, episodes: int | None, seed: int | None, path: Path) -> dict[str, Any]:
        self._require_own_world(episodes, seed)
        return self._visit(lambda visit: record(visit, 0, path)) | {"files": [str(path)]}

    def _require_own_world(self, episodes: int | None, seed: int | None) -> None:
        if episodes or seed is not None or self._checkpoint == "best":
            raise SpecError("an ecology has only its last state, so it takes no --episodes, --seed or best checkpoint")
        check_changes(load_playback_spec(self._run, self._entries[0]["trial"]), self._spec, resolved=False)

    def _visit(self, watch: Callable[[Visit], object]) -> dict[str, Any]:
        [entry], eager = self._entries, self._spec.replace(meta=self._spec.meta.replace(compile=False))
        folder = session_path(self._run.path, entry["trial"], entry["session"])
        with closing(BaseSession(eager, index=entry["session"], processes=1, starts=saved_starts(folder))) as session:
            watch(Visit(session, folder))
            shown = {"checkpoint": "last", "checkpoint_frame": entry["frames"], "train_seconds": entry["train_seconds"]}
            return summary_of_use(self._run, "enjoy", [entry | session.summarize() | shown])


def playback_of(run: SavedRun, spec: Spec, entries: list[dict[str, Any]], checkpoint: str | None) -> Playback:
    kinds: dict[type[Driver], type[Playback]] = {WorldDriver: _WorldPlayback}
    return kinds.get(driver_for(spec), Playback)(run, spec, entries, checkpoint)


def _run(evaluator: Evaluator, e: int, seed: int) -> Columns:
    return evaluator.run(seed)


@contextmanager
def _as_mistake() -> Iterator[None]:
    try:
        yield
    except UnforeseenError as error:
        raise SpecError(f"the saved policy has no net for its spaces, {error.spaces}") from None
