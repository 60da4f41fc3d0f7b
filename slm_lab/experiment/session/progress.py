"""How far a session has come, in a form that can be sent and shown."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from slm_lab.experiment.session.session import BaseSession
from slm_lab.spec.given import plain_name

MAX_BODIES = 12
FIGURES = {
    "episodes": ("train", "epi"),
    "return": ("train", "total_reward_ma"),
    "evaluation": ("eval", "total_reward"),
    "loss": ("train", "loss"),
    "frames/s": ("train", "fps"),
}


class BodyProgress(NamedTuple):
    aeb: tuple[int, int, int]
    seat: str | None
    figures: dict[str, float | None]


class SessionProgress(NamedTuple):
    envs: list[tuple[str, int, int, str]]  # each one's name, how much of its budget is spent, the budget and its unit
    bodies: list[BodyProgress]  # the first few
    more_bodies: int
    figures: Mapping[str, Any] = {}  # of a population as a whole, in place of its bodies'
    diagnoses: Sequence[str] = ()


def progress_of(session: BaseSession) -> SessionProgress:
    envs = [
        (plain_name(env.settings.name), session.loop.ticks, env.settings.max_generation, "generation")
        if env.settings.max_generation
        else (plain_name(env.settings.name), env.clock.frame, env.clock.max_frame, "frame")
        for env in session.envs
    ]
    if figures := session.driver.population_figures():
        return SessionProgress(envs, [], 0, figures)
    bodies = [
        BodyProgress(body.aeb, body.seat, {title: body.latest(*source) for title, source in FIGURES.items()})
        for body in session.aeb_space.bodies[:MAX_BODIES]
    ]
    return SessionProgress(
        envs, bodies, len(session.aeb_space.bodies) - len(bodies), {}, list(session.driver.diagnoses.texts.values())
    )
