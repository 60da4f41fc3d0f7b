"""Compiling a session's updates on a spare core, while the session itself compiles its acting.

An update's shapes are known only once a rollout has been played. So a second process plays one, acting eagerly, and
leaves the updates in the cache. Nothing else comes back from it, and the session never depends on it.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from slm_lab.experiment.baggage import Baggage
from slm_lab.experiment.session import Session, Starts
from slm_lab.experiment.spec import Spec
from slm_lab.workers.process import Worker, usable_cores

_PLAY_SECONDS = 5.0  # after which the first update is too far off to be worth it


class _Scout:
    def __init__(self, spec: Spec, starts: Starts, baggage: Baggage) -> None:
        baggage.unpack()
        self._session = Session(spec, processes=1, starts=starts)

    def run(self) -> None:
        session, started = self._session, time.monotonic()
        session.compiler.only_updates = True
        learners = [
            own.algorithm
            for own, agent in zip(session.agents, session.spec.agent, strict=True)
            if agent.net and not agent.frozen
        ]
        with closing(session), session.computing():
            session.begin()
            while (
                not all(own.updates for own in learners)
                and time.monotonic() - started - session.compiler.seconds < _PLAY_SECONDS
            ):
                session.loop.tick()

    def close(self) -> None:
        pass


@contextmanager
def scouting(session: Session) -> Iterator[None]:
    """Start a scout if the session's first step is not in the cache, and a core is free."""
    spec, cores = session.spec, min(session.meta.workers or usable_cores(), usable_cores())

    def start(name: str) -> None:
        session.compiler.on_build = None
        if not session.compiler.compiled_steps and ".act" in name:
            scout = Worker("the scout", partial(_Scout, spec, session.starts, Baggage(spec.model_dump())))
            stack.callback(scout.close, patience=0)
            scout.send("run")

    with ExitStack() as stack:
        if (
            cores > 1
            and session.meta.executor == "local"
            and all(env.kind in ("gymnasium", "pettingzoo") for env in spec.env)
        ):
            session.compiler.on_build = start
        yield
