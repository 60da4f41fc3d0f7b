"""Real evaluation, on environments and random streams of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slm_lab.agent.agent import Agent
from slm_lab.agent.algorithm.base import Algorithm
from slm_lab.env.base import ENV_KINDS, Env, EnvSettings, Purpose
from slm_lab.env.settings import SteppedSettings
from slm_lab.rollout.allowance import Allowance
from slm_lab.rollout.loop import Loop
from slm_lab.rollout.opponents import Opponent, Substitution
from slm_lab.space.aeb_space import AEBSpace
from slm_lab.space.group import Group
from slm_lab.space.logs import AGAINST, episode_metrics, mean_by_body
from slm_lab.space.rows import Columns, join
from slm_lab.space.seating import Seating
from slm_lab.space.seeds import derive_seed, seeded_globals, stream
from slm_lab.spec.errors import RunError
from slm_lab.storage.files import printable
from slm_lab.workers.watchdog import Watchdog


class Rules(NamedTuple):
    samples: bool = False  # whether agents draw from their policies
    lineups: Sequence[Mapping[str, Opponent]] = ()  # in a game: opponents by seat. Each lineup gets all the episodes.
    drops_repeats: bool = False  # whether a game that cannot go another way counts once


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
        rules: Rules | None = None,
    ) -> None:
        """The number of copies in `purpose` is chosen here."""
        self.settings, self.rules = settings, rules or Rules()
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
        self.shortfall, self.has_cut, self.has_repeated = "", False, False
        self._lineup: Mapping[str, Opponent] = {}
        self._has_drawn = False  # whether a player has used its random stream
        self._courses: list[np.ndarray] = []  # for each copy in each round, a number that stands for all that happened

    def run(self, seed: int, count: int | None = None, on_tick: Callable[[Env], None] | None = None) -> Columns:
        """The episodes, each with the `a` and `b` of the body that played it. Those of opponents are left out.

        Against several opponents, each has a column that holds the returns against it.
        """
        count, blocks = count or self.episodes, []
        self.has_cut = self.has_repeated = False
        lineups, names = self.rules.lineups or [{}], opponent_names(self.rules.lineups)
        for index, lineup in enumerate(lineups):
            played = self.run_lineup(lineup, derive_seed(seed, "lineup", index) if index else seed, count, on_tick)
            played = {name: column[~played["is_opponent"]] for name, column in played.items()}
            for name in names if len(names) > 1 else ():
                is_theirs = name in (opponent.name for opponent in lineup.values())
                played[f"{AGAINST}{printable(name)}"] = played["total_reward"] + (0 if is_theirs else np.nan)
            blocks.append(played)
        return join(blocks)

    def run_lineup(
        self, lineup: Mapping[str, Opponent], seed: int, count: int, on_tick: Callable[[Env], None] | None = None
    ) -> Columns:
        """The episodes of all seats, each with the number of its `game`, and whether it `is_opponent`'s."""
        blocks, steps, shares = [], 0, len(self.rules.lineups) or 1
        self._lineup, self._has_drawn, self._courses = lineup, False, []
        try:
            loop = self._open()
            env = loop.envs[0]
            copies = env.purpose.copies
            for first in range(0, count, copies):
                for group, episodes in self._play(loop, derive_seed(seed, first // copies), on_tick):
                    body, copy = np.divmod(episodes["row"], group.copies)
                    episodes |= {"a": np.full(len(body), group.a), "b": np.array(group.slots)[body]}
                    taken = np.array([seat in lineup for seat in group.seats] or [False] * len(group.slots))
                    episodes |= {"game": first + copy, "is_opponent": taken[body]}
                    blocks.append({name: column[first + copy < count] for name, column in episodes.items()})
                steps += shares * env.clock.frame
                if steps >= self.allowance.steps or (self.has_cut and steps >= self.allowance.steps_if_cut):
                    break
        except RunError as error:
            error.args = (f"in an evaluation, {error}",)
            raise
        self.shortfall = self._explain(env.settings.name, min(first + copies, count), count)
        played, courses = join(blocks), np.concatenate(self._courses)[:count]
        if self.rules.drops_repeats and env.has_seats and len(courses) > 1 and not (self._has_drawn or np.ptp(courses)):
            self.has_repeated = True
            return {name: column[played["game"] == 0] for name, column in played.items()}
        return played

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
        agents = [Agent(self._algorithms[a], a, space, stream(0), True, self.rules.samples) for a in env.seating.counts]
        return Loop(space, agents, [env])

    def _play(self, loop: Loop, seed: int, on_tick: Callable[[Env], None] | None) -> list[tuple[Group, Columns]]:
        """One round: a whole game in each copy, or else the first episode of each row."""
        env = loop.envs[0]
        env.clock.frame = 0
        for agent in loop.agents:
            agent.rng = stream(seed, "act", agent.a)
        finished: dict[Group, np.ndarray] = {}  # the rows that have played their part
        heeded = {group.a for group in env.groups if not (group.seats and self._lineup.keys() >= {*group.seats})}
        streams = [*(agent.rng for agent in loop.agents if agent.a in heeded), stream(seed, "opponents")]
        unused = [rng.bit_generator.state for rng in streams]
        loop.interferences = {env.e: Substitution(env.groups, self._lineup, streams[-1])} if self._lineup else {}
        course = np.zeros(env.purpose.copies)
        trainer = self._purpose.trainer
        with seeded_globals(seed), Watchdog(loop.call), trainer.lending() if trainer else nullcontext():
            loop.reset(seed)
            for group in env.groups:
                group.assembler.take_episodes()  # what was left of the last round
            for _ in range(self.allowance.max_t):
                if on_tick:
                    on_tick(env)
                loop.tick()
                if self.rules.drops_repeats and env.has_seats:
                    course = _continued(course, env.groups)
                for group in env.groups:
                    finished[group] = finished.get(group, False) | group.rows.terminated | group.rows.truncated
                if any(self._playing(env, group, finished[group]).any() for group in env.groups):
                    continue
                # An agent's bodies may enter only after the others' are done.
                if env.whole_games or all(
                    any(finished[group].any() for group in agent.groups) for agent in loop.agents
                ):
                    break
        self._has_drawn |= unused != [rng.bit_generator.state for rng in streams]
        self._courses.append(course)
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


def opponent_names(lineups: Sequence[Mapping[str, Opponent]]) -> list[str]:
    return list(dict.fromkeys(opponent.name for lineup in lineups for opponent in lineup.values()))


def _continued(course: np.ndarray, groups: Sequence[Group]) -> np.ndarray:
    """Mix a tick into each copy's number. Games that went differently are all but sure to end with others."""
    for group in groups:
        rows = group.rows
        seen = rows.state.reshape(len(rows), -1)
        marks = (seen @ np.sin(np.arange(1, seen.shape[1] + 1))) * rows.due + rows.reward * math.pi
        for of_body in marks.reshape(-1, group.copies):
            course = np.sin(course * math.e + of_body)
    return course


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
