"""The driver of a persistent world, whose bodies are born and die. It is scored as it lives, and never reset."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, cast

from slm_lab.agent.algorithm.base import ALGORITHMS
from slm_lab.env.base import ENV_KINDS, Env
from slm_lab.env.habitat import SCORE, Habitat
from slm_lab.experiment.assembly.formats import upgrade_checkpoint
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.experiment.session.drivers.ticks import Driver
from slm_lab.experiment.session.journal import Journal
from slm_lab.experiment.session.parts import SessionParts
from slm_lab.experiment.session.scoring import Scoring
from slm_lab.rollout.allowance import EVAL_MAX_T
from slm_lab.rollout.video import record
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import Key, SpecError
from slm_lab.storage.checkpoints import Checkpoints
from slm_lab.storage.saved_run import is_return

log = logging.getLogger(__name__)

VISIT_FRAMES, _TEXT_FRAMES = 300, 100
_FOR_EVALUATION = ("eval_episodes", "final_eval_episodes", "eval_max_t", "stop_return")


class WorldDriver(Driver):
    flush_frames = 500  # a frame is a step of all its bodies

    def __init__(self, session: SessionParts) -> None:
        super().__init__(session)
        self.habitat = _habitat_of(session)
        self.tables = self.habitat.tables

    @classmethod
    def suits(cls, spec: Spec) -> bool:
        return any(issubclass(ENV_KINDS.find(env.kind), Habitat) for env in spec.env)

    @classmethod
    def prepare(cls, spec: Spec) -> Spec:
        """The policy score stands in for the return as a search's objective."""
        _refuse_misfits(spec)
        meta = super().prepare(spec).meta.replace(defaults="classic")  # its learners live briefly, and start often
        if is_return(meta.objective.key):
            meta = meta.replace(objective=meta.objective.replace(key=SCORE, direction="minimize"))
        return spec.replace(meta=meta)

    def advance(self, until: Mapping[int, int]) -> None:
        while not (self.habitat.clock.frame >= until[0] or self.is_paused or self.habitat.extinct):
            self.session.loop.tick()

    def take_rows(self, closing: bool) -> Mapping[str, Columns]:
        return self.habitat.take_rows(closing)

    def dead_end(self) -> str | None:
        return f"the population died out at frame {self.session.frame:,}" if self.habitat.extinct else None

    def scoring(self, journal: Journal, folder: Path, policy: Callable[[], dict[str, Any]]) -> Scoring:
        return _LiveScoring(self.session, journal)

    def objective(self) -> float | None:
        if self.habitat.extinct:
            return None
        figures, key = self.habitat.figures(), self.session.meta.objective.key
        return figures[key] if key in figures else super().objective()

    def baseline(self) -> None:
        return None

    def summarize(self, bodies: list[dict[str, Any]]) -> dict[str, Any]:
        for body, score in zip(bodies, self.habitat.occupants()[SCORE].tolist(), strict=True):
            body[SCORE] = None if math.isnan(score) else score
        figures = self.habitat.figures()
        return figures | {"score": None if figures[SCORE] is None else -figures[SCORE]}

    def population_figures(self) -> Mapping[str, Any]:
        return self.habitat.figures()

    def record_gif(self, folder: Path, path: Path) -> None:
        with closing(SessionParts(self.session.spec, processes=1, starts=self.session.starts)) as copy:
            record(Visit(copy, folder), self.session.seed, path)
        log.info("There is no display, so the steps that would come next are in %s", path)


class _LiveScoring(Scoring):
    """A world has no best moment to keep."""

    def score(self, frames: Mapping[int, int], last: bool) -> None:
        self._journal.write_scores(frames[0], _habitat_of(self._session).occupants())


def _habitat_of(session: SessionParts) -> Habitat:
    return cast(Habitat, session.envs[0])


def _refuse_misfits(spec: Spec) -> None:
    agent, meta, name = spec.agent[0], spec.meta, spec.agent[0].algorithm.name
    scorable = ALGORITHMS.find(name).shows_policy
    refusals: list[tuple[object, tuple[Key, ...], str]] = [
        (len(spec.env) > 1, ("env",), "an ecology is scored as a whole, so it must be the only environment"),
        (len(spec.agent) > 1, ("agent",), "an ecology has one agent, and each creature is a body of it"),
        (spec.seatings()[0].counts.get(0), ("body", "num"), "each creature is a body. Set env.num_agents."),
        (agent.seats, ("agent", 0, "seats"), "an ecology has no named seats. Remove this key."),
        (agent.frozen, ("agent", 0, "frozen"), "a creature has to learn its own reward. Remove this key."),
        (
            not scorable or agent.centralized,
            ("agent", 0, "algorithm"),
            "a creature needs action probabilities, learns as it lives, and sees only its own window. Use PPO, "
            "ActorCritic or ACKTR, with no centralized_critic.",
        ),
        (
            agent.net and agent.episodic,
            ("agent", 0, "memory"),
            "a creature's only episode ends at its death, so it cannot wait for whole ones. Use PPO, ActorCritic or "
            "ACKTR, with OnPolicyBatchReplay.",
        ),
        (agent.net and agent.share_weights, ("agent", 0, "share_weights"), "each creature learns alone. Set it false."),
    ]
    for key in meta.changed(*_FOR_EVALUATION):
        resolved = (key, meta.eval_max_t) == ("eval_max_t", EVAL_MAX_T)
        refusals.append((not resolved, ("meta", key), "an ecology plays no evaluation. Remove it."))
    for refused, path, problem in refusals:
        if refused:
            raise SpecError(problem, *path)


class Visit:
    """A new session goes on from a checkpoint for a while, and writes nothing. It still learns, as newborns must.

    One whose population died out starts again from its founders.
    """

    def __init__(self, session: SessionParts, folder: Path) -> None:
        self.session = session
        with closing(Checkpoints(folder / "checkpoint")) as checkpoints:
            self._state = checkpoints.load(fall_back=True)
        if self._state is None:
            raise SpecError(f"{folder} has no world to show: it stopped before any checkpoint.")

    def run(self, seed: int, *, on_tick: Callable[[Env], None]) -> Columns:
        """As an evaluator's, but with no episodes to give. The world has its own generator, so `seed` goes unused."""
        session, habitat = self.session, _habitat_of(self.session)
        with session.computing():
            if self._state["envs"][0]["extinct"]:
                log.info("The population died out, so this shows its founders.")
                session.begin()
            else:
                session.go_back_to(upgrade_checkpoint(self._state))
            for frame in range(VISIT_FRAMES + 1):
                on_tick(habitat)
                if frame % _TEXT_FRAMES == 0 or habitat.extinct:
                    log.info("%s", habitat.as_text())
                if frame == VISIT_FRAMES or habitat.extinct:
                    break
                session.loop.tick()
        return {}
