"""Stepping copies of a PettingZoo environment, one after another."""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slm_lab.env.pettingzoo.game import Game, News, new_game
from slm_lab.env.pettingzoo.seats import FixedSeats, Kind, OpenSeats
from slm_lab.env.pettingzoo.settings import Factory
from slm_lab.env.tape import ANCHOR_STEPS, MAX_STEPS, differing_attributes, plain_attributes
from slm_lab.space.observations import MASK
from slm_lab.space.rows import Allocator, Rows
from slm_lab.space.seeds import GlobalGenerators, derive_seed
from slm_lab.spec.errors import RunError


@dataclass(frozen=True)
class Blueprint:
    """All that a process needs to step some copies. `names` has the seats of each of `kinds`, where they are fixed."""

    factory: Factory
    max_t: int | None
    count: int
    one_episode: bool
    seed: int
    kinds: list[Kind]
    names: list[list[Hashable]]

    def allocate(self, zeros: Allocator = np.zeros) -> FixedSeats:
        blocks = zip(self.kinds, self.names, strict=True)
        rows = [(kind, kind.allocate(len(names) * self.count, zeros)) for kind, names in blocks]
        return FixedSeats(rows, self.names, self.count)

    def stepper(self, rows: FixedSeats | OpenSeats, start: int, stop: int, render_mode: str | None = None) -> "Games":
        return Games(self, rows, start, stop, render_mode)


@dataclass
class _Copy:
    index: int
    game: Game
    due: list[tuple[int, int]] = field(default_factory=list)  # the block and row of each of `game.due`
    # Since its anchor:
    anchor: int = 0
    actions: bytearray = field(default_factory=bytearray)
    earned: float = 0.0


class Games:
    """Steps the copies from `start` to `stop`. A copy is reset on the tick that ends its last seat's episode."""

    def __init__(
        self, plan: Blueprint, seats: FixedSeats | OpenSeats, start: int, stop: int, render_mode: str | None
    ) -> None:
        self.plan, self.seats = plan, seats
        self._copies = []
        for index in range(start, stop):
            GlobalGenerators.seed(derive_seed(plan.seed, index))  # so that a copy is the same in any process
            env = plan.factory(render_mode if index == 0 else None)
            self._copies.append(_Copy(index, new_game(env, plan.max_t)))
        self._own = slice(start, stop)
        self._seed = self._ticks = 0
        self._checked: set[Kind] = set()

    def reset(self, seed: int) -> None:
        self._seed, self._ticks = seed, 0
        self.seats.clear(forget=self.plan.one_episode)
        self._lower_flags()
        for _, rows in self.seats.blocks:
            self._mine(rows.info)[...] = np.nan
        for copy in self._copies:
            try:
                self._begin(copy, anchor=True)
                self._announce(copy, [], rewarded=False)
            except Exception as error:
                error.copy_index = copy.index  # type: ignore[attr-defined]
                raise

    def step(self) -> int:
        blocks = self.seats.blocks
        self.seats.next_tick()
        # Other rows' actions are stale, or another process's, and are decoded in vain.
        decoded = [kind.actions.decode_rows(rows.action) for kind, rows in blocks]
        self._lower_flags()
        self._ticks += 1
        playing = [copy for copy in self._copies if copy.due]
        for copy in playing:
            try:
                if not self.plan.one_episode and self._ticks - copy.anchor <= MAX_STEPS:
                    for block, row in copy.due:
                        copy.actions += blocks[block][1].action[row].tobytes()
                ended = copy.game.step([decoded[block][row] for block, row in copy.due])
                self._announce(copy, ended)
                if not (copy.due or self.plan.one_episode):
                    self._begin(copy, anchor=self._ticks - copy.anchor >= ANCHOR_STEPS)
                    self._announce(copy, [], rewarded=False)
            except Exception as error:
                error.copy_index = copy.index  # type: ignore[attr-defined]
                raise
        return len(playing)

    def tracks(self) -> list[dict[str, Any]]:
        return [
            {
                "anchor": copy.anchor,
                "ticks": self._ticks,
                "actions": np.frombuffer(bytes(copy.actions), np.uint8),
                "earned": repr(copy.earned),
                "seen": self._seen(copy.game),
                "attributes": plain_attributes(copy.game.env),
            }
            for copy in self._copies
        ]

    def replay(self, seed: int, tracks: list[dict[str, Any]]) -> list[str] | None:
        self._seed, differing = seed, []
        for copy, track in zip(self._copies, tracks[self._own], strict=True):
            if track["ticks"] - track["anchor"] > MAX_STEPS:
                return None
            self._ticks, game, rest = track["anchor"], copy.game, track["actions"]
            self._begin(copy, anchor=True)
            for _ in range(track["anchor"], track["ticks"]):
                actions = []
                for news in game.due:
                    codec = self.seats.kind(news.seat, game.env).actions
                    action, rest = np.split(rest, [codec.width * codec.dtype.itemsize])
                    actions.append(codec.decode_rows(action.copy().view(codec.dtype)[None])[0])
                for news in (*game.step(actions), *game.due):
                    copy.earned += _number(news.reward)
                if not game.due:
                    game.begin()
            if (repr(copy.earned), self._seen(game)) != (track["earned"], track["seen"]):
                return None
            self._ticks, copy.actions = track["ticks"], bytearray(track["actions"].tobytes())
            copy.due = [self.seats.place(news.seat, copy.index, game.env) for news in game.due]
            differing += differing_attributes(game.env, track["attributes"])
        return differing

    def render(self) -> Any:
        return self._copies[0].game.env.render()

    def close(self) -> None:
        for copy in self._copies:
            copy.game.env.close()

    def _mine(self, column: np.ndarray) -> np.ndarray:
        """A view of the rows of these copies."""
        return column.reshape(len(column) // self.plan.count, self.plan.count, *column.shape[1:])[:, self._own]

    def _lower_flags(self) -> None:
        for _, rows in self.seats.blocks:
            self._mine(rows.flags)[...] = self._mine(rows.reward)[...] = False

    def _begin(self, copy: _Copy, anchor: bool) -> None:
        if anchor:
            copy.anchor, copy.actions, copy.earned = self._ticks, bytearray(), 0.0
        copy.game.begin(derive_seed(self._seed, copy.index, self._ticks) if anchor else None)

    def _announce(self, copy: _Copy, ended: list[News], rewarded: bool = True) -> None:
        """Write a copy's news into the rows of its seats."""
        env, whole, copy.due = copy.game.env, None, []
        for news in (*ended, *copy.game.due):
            seat, _, reward, terminated, truncated, _ = news
            block, row = self.seats.place(seat, copy.index, env)
            kind, rows = self.seats.blocks[block]
            over = terminated or truncated
            percept = rows.final if over else rows.percept
            if rewarded:
                rows.reward[row] += (reward := _number(reward))
                copy.earned += reward
            try:
                self._perceive(kind, rows, row, news)
            except RunError as error:
                raise RunError(f"seat {seat}: {error}") from None
            if kind.global_states:
                whole = env.state() if whole is None else whole
                kind.global_states.write(percept["global_state"], row, whole)
            if over:
                rows.terminated[row], rows.truncated[row] = terminated, truncated
                self.seats.vacate(seat, copy.index)
            else:
                rows.due[row] = True
                copy.due.append((block, row))

    def _perceive(self, kind: Kind, rows: Rows, row: int, news: News) -> None:
        observation, info, over = news.observation, news.info, news.terminated or news.truncated
        if observation is None and over:
            rows.final["state"][row] = rows.state[row]
        else:
            if kind not in self._checked:
                self._checked.add(kind)
                kind.states.check(observation)
            kind.states.write(rows.final["state"] if over else rows.state, row, observation)
            info = {**info, MASK: observation[MASK]} if kind.states.has_mask else info
        if kind.info.needed:
            (kind.info.read_final if over else kind.info.read)(info, rows, row)
        kind.info.check_step(info)

    def _seen(self, game: Game) -> int:
        """A checksum of who is to act, and on what."""
        checksum = 0
        for news in game.due:
            codec = self.seats.kind(news.seat, game.env).states
            codec.write(state := np.zeros((1, *codec.shape), codec.dtype), 0, news.observation)
            checksum = zlib.crc32(str(news.seat).encode() + state.tobytes(), checksum)
        return checksum


def _number(reward: Any) -> float:
    return reward.item() if isinstance(reward, np.ndarray) else float(reward)
