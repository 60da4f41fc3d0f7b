"""The usual driver, which advances a tick at a time and scores by playing evaluations."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from slm_lab.experiment.assembly.spec import Spec
from slm_lab.experiment.session.diagnosis import Diagnoses
from slm_lab.experiment.session.journal import Journal
from slm_lab.experiment.session.parts import SessionParts
from slm_lab.experiment.session.scoring import PlayedScoring, Scoring
from slm_lab.rollout.allowance import Allowance
from slm_lab.rollout.baseline import BaselineRow
from slm_lab.rollout.league import League
from slm_lab.rollout.video import MAX_GIF_PICTURES, record
from slm_lab.space.rows import Columns
from slm_lab.space.seeds import stream
from slm_lab.spec.errors import Key, MachineError, SpecError

log = logging.getLogger(__name__)


def league_places(session: SessionParts) -> Iterator[tuple[int, int]]:
    """Each agent that has a league, with each of its games."""
    for a, agent in enumerate(session.spec.agent):
        for env in (env for env in session.envs if agent.league and a in env.seating.counts):
            needs = {
                "needs an agent that learns": agent.learns,
                "needs a PettingZoo game with a fixed set of seats": env.settings.survey.seats,
                "needs an agent that has all of its game's seats": len(env.seating.counts) == 1,
                "needs share_weights": agent.share_weights,
            }
            for problem in (problem for problem, holds in needs.items() if not holds):
                raise SpecError(problem, "agent", a, "league")
            yield a, env.e


class Driver:
    plays_elsewhere: ClassVar[bool] = False  # whether it plays on copies and workers of its own
    # Finished episodes go to disk at least this often, so that memory stays flat however rarely the run logs.
    flush_frames: ClassVar[int] = 100_000

    def __init__(self, session: SessionParts) -> None:
        self.session, self.diagnoses = session, Diagnoses(session)
        self.tables: Mapping[str, Sequence[str]] = {}  # the columns of each table of its own
        self.is_paused = False
        self.start_leagues()

    def start_leagues(self) -> None:
        session = self.session
        for a, e in league_places(session):
            rng, samples = stream(session.seed, "league", a, e), session.meta.eval_policy == "sample"
            league = League(session.algorithms[a], session.envs[e], rng, samples)
            session.leagues.append(league)
            session.loop.interferences[e] = league

    # Before the session is built

    @classmethod
    def suits(cls, spec: Spec) -> bool:
        return True

    @classmethod
    def prepare(cls, spec: Spec) -> Spec:
        """Refuse what cannot work with this driver, and settle the keys that it decides."""
        problem = "only TPG and NES have generations, and no agent here evolves. Count frames."
        for e, env in enumerate(spec.env):
            if env.max_generation:
                raise SpecError(problem, "env", e, "max_generation")
        if spec.meta.eval_generations:
            raise SpecError(problem, "meta", "eval_generations")
        return spec

    @classmethod
    def idle_keys(cls, spec: Spec) -> Iterable[tuple[Key, ...]]:
        return ()

    # Advancing

    def advance(self, until: Mapping[int, int]) -> None:
        """Until one of these environments has reached its frame, or another thread sets `is_paused`."""
        tick, arrived = self.session.loop.tick, False
        stops = [(self.session.clocks[e], frame) for e, frame in until.items()]
        while not (arrived or self.is_paused):
            tick()
            for clock, frame in stops:
                arrived |= clock.frame >= frame

    def take_rows(self, closing: bool) -> Mapping[str, Columns]:
        """The new rows of its `tables`. `closing` adds those that only a run's end has."""
        return {}

    def dead_end(self) -> str | None:
        """Why the session can have no score, however long it runs."""
        return None

    # Scoring

    def scoring(self, journal: Journal, folder: Path, policy: Callable[[], dict[str, Any]]) -> Scoring:
        """`policy` gives what a policy file is to hold."""
        return PlayedScoring(self.session, journal, folder, policy, self.diagnoses)

    def objective(self) -> float | None:
        return self.session.meta.objective.value(self.session.aeb_space.bodies)

    def baseline(self) -> list[BaselineRow] | None:
        """The return of random play, for each body."""
        session = self.session
        for evaluator in session.evaluators:
            evaluator.close()
        try:
            return [row for env in session.envs for row in session.random_returns(env.e)]
        except Exception as error:  # the run itself is done, and sound
            if MachineError.behind(error):
                raise
            log.warning("Random play could not be measured, so the report has no baseline: %s", error)
            return None

    # Summarising

    def summarize(self, bodies: list[dict[str, Any]]) -> dict[str, Any]:
        """The summary's "score", which is better when higher, and any other figures. It may add to the `bodies`."""
        contestants = self.session.contestants
        returns = [body["eval_return"] for body in bodies if body["aeb"][0] in contestants and body["episodes"]]
        return {"score": sum(returns) / len(returns) if returns else None}

    def population_figures(self) -> Mapping[str, Any]:
        """For the progress display, in place of the bodies' figures."""
        return {}

    def stepping(self, e: int) -> str:
        """For `check`: how an environment is stepped."""
        return self.session.envs[e].stepping

    def candidates(self, a: int) -> int | None:
        """For `check`: the size of an agent's first generation, if it has generations."""
        return None

    def record_gif(self, folder: Path, path: Path) -> None:
        """For a `dev` run with no display. Each further environment gets a file of its own."""
        for e in range(len(self.session.envs)):
            self._record_one(e, path.with_stem(f"{path.stem}_e{e}") if e else path)

    def _record_one(self, e: int, path: Path) -> None:
        session = self.session
        evaluator = session.evaluator(e, 1, "rgb_array")
        evaluator.allowance = Allowance(min(evaluator.allowance.max_t, MAX_GIF_PICTURES // 3))
        try:
            if record(evaluator, session.seed, path):
                log.info("There is no display, so an episode is in %s", path)
        except Exception as error:  # a machine with no display often cannot render at all
            log.warning("%s could not be rendered: %s", session.spec.env[e].name, error)
