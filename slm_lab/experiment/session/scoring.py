"""Scoring a session as it trains, and keeping its best policy."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from slm_lab.experiment.session.diagnosis import Diagnoses
from slm_lab.experiment.session.journal import Journal
from slm_lab.experiment.session.parts import SessionParts
from slm_lab.rollout.evaluation import score_bodies
from slm_lab.rollout.policy_check import require_faithful_policy
from slm_lab.space.rows import Columns
from slm_lab.space.seeds import derive_seed
from slm_lab.storage.archive import DamagedError, read_archive, write_archive


class Scoring:
    def __init__(self, session: SessionParts, journal: Journal) -> None:
        self._session, self._journal = session, journal
        self.scores: list[list[float]] = [[] for _ in session.envs]  # the latest, of each body that counts
        self.scored_at = [-1] * len(session.envs)  # the updates of each environment's agents
        self.can_be_cut_short = False  # whether it is at work, on something that changes nothing in training

    def score(self, frames: Mapping[int, int], last: bool) -> None:
        """Write a row of `eval.csv` for each body in these environments, at these frames."""
        raise NotImplementedError

    def finish(self) -> None:
        """After the last scores."""


class PlayedScoring(Scoring):
    """By episodes on environments of their own."""

    def __init__(
        self,
        session: SessionParts,
        journal: Journal,
        folder: Path,
        policy: Callable[[], dict[str, Any]],
        diagnoses: Diagnoses,
    ) -> None:
        super().__init__(session, journal)
        self._path, self._policy, self._diagnoses = folder / "checkpoint" / "best.safetensors", policy, diagnoses
        self._best = -np.inf
        self._best_cut_at: list[int | None] = [None] * len(session.envs)  # the steps at which episodes were cut short
        with suppress(DamagedError):  # the file is the record, as it may be newer than the checkpoint
            best = read_archive(self._path)
            self._best, self._best_cut_at = best["score"], best.get("cut_at", self._best_cut_at)
            session.best = {"score": self._best, "frame": best["frame"]}

    def score(self, frames: Mapping[int, int], last: bool) -> None:
        """To judge the policy, any other environment whose agents have learned since its last score is played too."""
        session = self._session
        updates = [sum(session.algorithms[a].updates for a in env.seating.counts) for env in session.envs]
        stale = {e: session.clocks[e].frame for e, count in enumerate(updates) if count != self.scored_at[e]}
        # An evaluation that takes a turn on training's own copy changes that, so a stop has to wait for it.
        self.can_be_cut_short = all(env.lend() is None or env.settings.eval for env in session.envs)
        results = {e: self._play(e, frame, last) for e, frame in sorted({**stale, **frames}.items())}
        self.can_be_cut_short = False
        for e, played in results.items():
            evaluator = session.evaluators[e]
            evaluator.note_carried()
            session.caveats.note_evaluation(evaluator)
            bodies = [body for body in score_bodies(e, played, ()) if body["aeb"][0] in session.contestants]
            self.scores[e], self.scored_at[e] = [body["eval_return"] for body in bodies], updates[e]
            if not evaluator.lasting:
                evaluator.close()
            if session.envs[e].disturbed:
                session.restart(session.envs[e])
        for e, frame in frames.items():
            self._journal.write_eval(e, frame, results[e])
        self._keep_if_best()
        self._diagnoses.update(last)

    def finish(self) -> None:
        session = self._session
        for env, evaluator in zip(session.envs, session.evaluators, strict=True):
            evaluator.close()
            session.caveats.note_levels(env, evaluator)
        for algorithm, device_copy in zip(session.algorithms, session.device_copies, strict=True):
            require_faithful_policy(algorithm, on_gpu=device_copy is not None)

    def _play(self, e: int, frame: int, last: bool) -> Columns:
        session, evaluator = self._session, self._session.evaluators[e]
        evaluator.allowance = session.allowance(e, last)
        episodes = session.meta.final_eval_episodes if last else None
        return evaluator.run(derive_seed(session.seed, "eval", e, frame), episodes)

    def _keep_if_best(self) -> None:
        """A score from episodes that were cut short cannot be compared with one from longer episodes, and gives way."""
        evaluators = self._session.evaluators
        limits = [evaluator.allowance.max_t for evaluator in evaluators]
        outgrown = any(cut_at and cut_at < limit for cut_at, limit in zip(self._best_cut_at, limits, strict=True))
        if (scores := list(chain(*self.scores))) and (outgrown or np.mean(scores) >= self._best):
            self._best = float(np.mean(scores))
            self._best_cut_at = [evaluator.allowance.max_t if evaluator.has_cut else None for evaluator in evaluators]
            self._session.best = {"score": self._best, "frame": self._session.frame}
            write_archive(self._path, self._policy() | {"score": self._best, "cut_at": self._best_cut_at})
