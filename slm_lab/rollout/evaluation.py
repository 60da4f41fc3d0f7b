"""Real evaluation: greedy, on environments and random streams of its own."""

import logging
import math
from collections.abc import Callable, Sequence

import numpy as np

from slm_lab.agent.agent import Agent
from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.env.base import ENV_KINDS, Env, EnvSettings, Purpose
from slm_lab.rollout.loop import Loop
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.group import Group
from slm_lab.space.layout import AEB
from slm_lab.space.rows import Columns
from slm_lab.space.seeds import derive_seed, seeded_globals, stream
from slm_lab.spec.errors import RunError

log = logging.getLogger(__name__)

MAX_COPIES = 16


class Evaluator:
    """Plays `episodes` for each body of one environment.

    It plays in rounds, in which every copy starts one episode, so that short episodes count no more than long ones.
    """

    def __init__(
        self,
        algorithms: Sequence[Algorithm],
        settings: EnvSettings,
        bodies: Sequence[AEB],
        seed: int,
        episodes: int,
        max_t: int,
        processes: int = 1,
        render_mode: str | None = None,
    ) -> None:
        self._algorithms, self._settings, self._bodies = algorithms, settings, bodies
        self.episodes, self.max_t = episodes, max_t
        rounds = math.ceil(episodes / max(MAX_COPIES // len(bodies), 1))
        self._purpose = Purpose(math.ceil(episodes / rounds), seed, True, processes, render_mode)
        self._loop: Loop | None = None
        self._told_of_cap = render_mode is not None  # a recording is cut short on purpose

    def run(self, seed: int, count: int | None = None, on_tick: Callable[[Env], None] | None = None) -> list[Columns]:
        """The episodes of each group, each with the index of the `body` that played it."""
        count = count or self.episodes
        numbers = np.arange(math.ceil(count / self._purpose.copies))
        try:
            with seeded_globals(self._purpose.seed):
                self._loop = self._loop or self._build()
            rounds = [self._play(self._loop, derive_seed(seed, index), on_tick) for index in numbers.tolist()]
        except RunError as error:
            raise RunError(f"in an evaluation, {error}") from None
        results = []
        for blocks in zip(*rounds, strict=True):
            episodes = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
            body, copy = np.divmod(episodes["row"], self._purpose.copies)
            number = np.repeat(numbers, len(blocks[0]["row"])) * self._purpose.copies + copy
            results.append({name: column[number < count] for name, column in (episodes | {"body": body}).items()})
        return results

    def close(self) -> None:
        for env in self._loop.envs if self._loop else ():
            env.close()

    def _build(self) -> Loop:
        env = ENV_KINDS.find(self._settings.kind)(self._settings, self._bodies[0][1], self._bodies, self._purpose)
        space = AEBSpace(env.groups)
        present = sorted({a for a, _, _ in self._bodies})
        return Loop(space, [Agent(self._algorithms[a], a, space, stream(0), greedy=True) for a in present], [env])

    def _play(self, loop: Loop, seed: int, on_tick: Callable[[Env], None] | None) -> list[Columns]:
        """The first episode of each row."""
        env = loop.envs[0]
        env.clock.frame = 0
        for agent in loop.agents:
            agent.rng = stream(seed, "act", agent.a)
        playing = [np.ones(len(group.rows), bool) for group in env.groups]
        with seeded_globals(seed):
            loop.reset(seed)
            for _ in range(self.max_t):
                if on_tick:
                    on_tick(env)
                loop.tick()
                for group, rows in zip(env.groups, playing, strict=True):
                    rows &= ~(group.rows.terminated | group.rows.truncated)
                if not any(rows.any() for rows in playing):
                    break
        return [self._first_episodes(group, rows) for group, rows in zip(env.groups, playing, strict=True)]

    def _first_episodes(self, group: Group, playing: np.ndarray) -> Columns:
        if playing.any() and not self._told_of_cap:
            self._told_of_cap = True
            log.warning("Evaluation cut episodes of %s short at meta.eval_max_t, %d steps.", group.env_name, self.max_t)
        group.rows.final_info[playing] = group.rows.info[playing]
        group.assembler.end_episodes(np.flatnonzero(playing), group.clock.frame)
        episodes = group.assembler.take_episodes()
        assert episodes is not None
        _, first = np.unique(episodes["row"], return_index=True)
        return {name: column[first] for name, column in episodes.items()}
