"""What a session needs where its bodies are born and die: a spec that can, and a way to watch it."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from slm_lab.agent.algorithm.base import ALGORITHMS
from slm_lab.env.base import ENV_KINDS, Env
from slm_lab.env.habitat import SCORE, Habitat
from slm_lab.experiment.formats import upgrade_checkpoint
from slm_lab.experiment.spec import Spec
from slm_lab.rollout.allowance import EVAL_MAX_T
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import Key, SpecError
from slm_lab.storage.checkpoints import Checkpoints

if TYPE_CHECKING:
    from slm_lab.experiment.session import Session

log = logging.getLogger(__name__)

VISIT_FRAMES, _TEXT_FRAMES = 300, 100
_FOR_EVALUATION = ("eval_episodes", "final_eval_episodes", "eval_max_t", "stop_return")


def has_habitat(spec: Spec) -> bool:
    return any(issubclass(ENV_KINDS.find(env.kind), Habitat) for env in spec.env)


def for_habitat(spec: Spec) -> Spec:
    """Refuse what cannot work in one, and have the policy score stand in for the return as a search's objective."""
    if not has_habitat(spec):
        return spec
    spec = spec.replace(meta=spec.meta.replace(defaults="classic"))  # its learners live briefly, and start often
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
    if meta.objective.key not in ("total_reward", "eval_return"):
        return spec
    return spec.replace(meta=meta.replace(objective=meta.objective.replace(key=SCORE, direction="minimize")))


class Visit:
    """A new session goes on from a checkpoint for a while, and writes nothing. It still learns, as newborns must.

    One whose population died out starts again from its founders.
    """

    def __init__(self, session: "Session", folder: Path) -> None:
        self.session = session
        with closing(Checkpoints(folder / "checkpoint")) as checkpoints:
            self._state = checkpoints.load(fall_back=True)
        if self._state is None:
            raise SpecError(f"{folder} has no world to show: it stopped before any checkpoint.")

    def run(self, seed: int, *, on_tick: Callable[[Env], None]) -> Columns:
        """As an evaluator's, but with no episodes to give. The world has its own generator, so `seed` goes unused."""
        session, habitat = self.session, self.session.habitat
        assert habitat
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
