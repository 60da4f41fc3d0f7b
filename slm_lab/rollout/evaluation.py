"""Real evaluation, on environments and random streams of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slm_lab.agent.agent import Agent
from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.env.base import ENV_KINDS, Env, EnvSettings, Purpose
from slm_lab.env.settings import SteppedSettings
from slm_lab.rollout.allowance import Allowance
from slm_lab.rollout.loop import Loop
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.group import Group
from slm_lab.space.logs import episode_metrics, mean_by_body
from slm_lab.space.rows import Columns, join
from slm_lab.space.seating import Seating
from slm_lab.space.seeds import derive_seed, seeded_globals, stream
from slm_lab.spec.errors import RunError
from slm_lab.workers.watchdog import Watchdog


class Evaluator:
    """Plays `episodes` for each body of one environment.

    It plays in rounds, in which every copy starts one episode, so that short episodes count no more than long ones.
    `shortfall` says how the allowance has cut its latest run short, if it has.
    """

    saved = ("carried",)

    def __init__(
        self,
        algorithms: Mapping[int, Algorithm] | Sequence[Algorithm],
        settings: EnvSettings,
        e: int,
        seating: Seating,
        purpose: Purpose,
        episodes: int,
        allowance: Allowance,
        samples: bool = False,
    ) -> None:
        """The number of copies in `purpose` is chosen here. If it `samples`, agents draw from their policies."""
        self.settings, self._samples = settings, samples
        self._algorithms, self._place = algorithms, (settings, e, seating)
        self.episodes, self.allowance = episodes, allowance
        self._kind = ENV_KINDS.find(settings.kind)
        self.lasting = self._kind.lasting
        bodies = 1 if self._kind.has_seats else sum(seating.bodies().values())
        alone = purpose.render_mode or (isinstance(settings, SteppedSettings) and settings.is_isolated)
        at_once = 1 if alone else max(int(min(self._kind.most_evaluation_copies, allowance.side_by_side) // bodies), 1)
        copies = math.ceil(episodes / math.ceil(episodes / at_once))
        self._purpose = replace(purpose, copies=copies, evaluation=True)
        self.loop: Loop | None = None
        self.carried: list[Any] = []  # the attributes that its copies had after their latest episodes
        self.shortfall, self.has_cut = "", False

    def run(self, seed: int, count: int | None = None, on_tick: Callable[[Env], None] | None = None) -> Columns:
        """The episodes, each with the `a` and `b` of the body that played it."""
        count, blocks, steps, self.has_cut = count or self.episodes, [], 0, False
        try:
            loop = self._open()
            env = loop.envs[0]
            copies = env.purpose.copies
            for first in range(0, count, copies):
                for group, episodes in self._play(loop, derive_seed(seed, first // copies), on_tick):
                    body, copy = np.divmod(episodes["row"], group.copies)
                    episodes |= {"a": np.full(len(body), group.a), "b": np.array(group.slots)[body]}
                    blocks.append({name: column[first + copy < count] for name, column in episodes.items()})
                steps += env.clock.frame
                if steps >= self.allowance.steps or (self.has_cut and steps >= self.allowance.steps_if_cut):
                    break
        except RunError as error:
            error.args = (f"in an evaluation, {error}",)
            raise
        self.shortfall = self._explain(env.settings.name, min(first + copies, count), count)
        return join(blocks)

    def note_carried(self) -> None:
        if self.loop:
            self.carried = self.loop.envs[0].carried()

    def close(self) -> None:
        for env in self.loop.envs if self.loop else ():
            env.close()
        self.loop = None

    def _open(self) -> Loop:
        if not self.loop:
            with seeded_globals(self._purpose.seed):
                self.loop = self._build()
                if self.carried:
                    self.loop.envs[0].take_carried(self.carried)
        return self.loop

    def _explain(self, name: str, played: int, wanted: int) -> str:
        cut = f"Evaluation cut episodes of {name} short at {self.allowance.max_t:,} steps. meta.eval_max_t sets that."
        fewer = (
            f"Evaluation of {name} was cut short after {played} of {wanted} episodes, to stay within meta.eval_budget. "
            "Set meta.eval_episodes to play them all."
        )
        return " ".join([cut] * self.has_cut + [fewer] * (played < wanted))

    def _build(self) -> Loop:
        env = self._kind(*self._place, self._purpose)
        space = AEBSpace(env.groups)
        agents = [Agent(self._algorithms[a], a, space, stream(0), True, self._samples) for a in env.seating.counts]
        return Loop(space, agents, [env])

    def _play(self, loop: Loop, seed: int, on_tick: Callable[[Env], None] | None) -> list[tuple[Group, Columns]]:
        """One round: a whole game in each copy, or else the first episode of each row."""
        env = loop.envs[0]
        env.clock.frame = 0
        for agent in loop.agents:
            agent.rng = stream(seed, "act", agent.a)
        finished: dict[Group, np.ndarray] = {}  # the rows that have played their part
        with seeded_globals(seed), Watchdog(loop.call):
            loop.reset(seed)
            for group in env.groups:
                group.assembler.take_episodes()  # what was left of the last round
            for _ in range(self.allowance.max_t):
                if on_tick:
                    on_tick(env)
                loop.tick()
                for group in env.groups:
                    finished[group] = finished.get(group, False) | group.rows.terminated | group.rows.truncated
                if any(self._playing(env, group, finished[group]).any() for group in env.groups):
                    continue
                # An agent's bodies may enter only after the others' are done.
                if env.whole_games or all(
                    any(finished[group].any() for group in agent.groups) for agent in loop.agents
                ):
                    break
        return [(group, self._episodes(env, group, self._playing(env, group, finished[group]))) for group in env.groups]

    @staticmethod
    def _playing(env: Env, group: Group, finished: np.ndarray) -> np.ndarray:
        """The rows whose open episodes count."""
        playing = group.rows.due | (group.assembler.length > 0)
        return playing if env.whole_games else playing & ~finished

    def _episodes(self, env: Env, group: Group, playing: np.ndarray) -> Columns:
        self.has_cut |= bool(playing.any())
        group.rows.final_info[playing] = group.rows.info[playing]
        group.assembler.end_episodes(np.flatnonzero(playing), group.clock.frame)
        episodes = group.assembler.take_episodes()
        assert episodes is not None
        if env.whole_games:
            return episodes
        _, first = np.unique(episodes["row"], return_index=True)
        return {name: column[first] for name, column in episodes.items()}


def score_bodies(e: int, episodes: Columns, info_keys: Sequence[str]) -> list[dict[str, Any]]:
    """An entry like a summary's for each body that played some of an evaluation's episodes."""
    bodies, body = np.unique(np.stack([episodes["a"], episodes["b"]], 1), axis=0, return_inverse=True)
    means = mean_by_body(body, episodes["total_reward"], len(bodies))
    spreads = np.sqrt(mean_by_body(body, (episodes["total_reward"] - means[body]) ** 2, len(bodies)))
    columns = bodies.tolist(), np.bincount(body).tolist(), means.tolist(), spreads.tolist()
    entries: list[dict[str, Any]] = [
        {"aeb": [a, e, b], "episodes": count, "eval_return": mean, "eval_return_std": spread}
        for (a, b), count, mean, spread in zip(*columns, strict=True)
    ]
    for name, values in episode_metrics(episodes, info_keys).items():
        for entry, mean in zip(entries, mean_by_body(body, values, len(bodies)).tolist(), strict=True):
            entry.setdefault("metrics", {})[name] = None if math.isnan(mean) else mean
    return entries
