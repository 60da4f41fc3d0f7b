"""Stepping copies of a PettingZoo environment, one after another."""

import io
import zlib
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from slm_lab.env.base import Resumption
from slm_lab.env.copy import Copy
from slm_lab.env.findings import Findings
from slm_lab.env.info import as_reward
from slm_lab.env.pettingzoo.game import Game, News, new_game
from slm_lab.env.pettingzoo.seats import FixedSeats, Kind, OpenSeats
from slm_lab.env.pettingzoo.settings import Factory
from slm_lab.env.tape import ANCHOR_STEPS, MAX_STEPS
from slm_lab.space.observations import MASK
from slm_lab.space.rows import Allocator, Rows
from slm_lab.space.seeds import derive_seed
from slm_lab.spec.errors import RunError
from slm_lab.storage.attributes.digests import Digests


@dataclass(frozen=True)
class Blueprint:
    """All that a process needs to step some copies. `names` has the seats of each of `kinds`, where they are fixed."""

    factory: Factory
    max_t: int | None
    asks_for_masks: bool
    count: int
    one_episode: bool
    seed: int
    kinds: list[Kind]
    names: list[list[Hashable]]

    def allocate(self, zeros: Allocator = np.zeros) -> FixedSeats:
        blocks = zip(self.kinds, self.names, strict=True)
        rows = [(kind, kind.allocate(len(names) * self.count, zeros)) for kind, names in blocks]
        return FixedSeats(rows, self.names, self.count)

    def stepper(
        self, rows: FixedSeats | OpenSeats, start: int, stop: int, render_mode: str | None = None, given: Any = None
    ) -> "Games":
        return Games(self, rows, start, stop, render_mode, given)


class GameCopy(Copy):
    def __init__(self, plan: Blueprint, index: int, render_mode: str | None, given: Any) -> None:
        self.index, self._plan = index, plan
        self.due: list[tuple[int, int]] = []  # the block and row of each of `game.due`
        self.anchored_at = 0  # the tick of its latest seeded reset
        # The tick at which a replay would start, and what has happened since.
        self.marked_at, self.actions, self.earned = 0, bytearray(), 0.0
        build = partial(plan.factory, render_mode if index == 0 else None)
        super().__init__(build, derive_seed(plan.seed, index), True, given, lent=plan.one_episode)

    @property
    def root(self) -> Game:
        return self.game

    def begin(self, seed: int) -> None:
        self.game.begin(seed)

    def _open(self, given: Any = None) -> None:
        super()._open(given)
        self.game = new_game(self.env, self._plan.max_t, self._plan.asks_for_masks)


class Games:
    """Steps the copies from `start` to `stop`. A copy is reset on the tick that ends its last seat's episode.

    A `given` environment is the only copy. An evaluation only borrows it.
    """

    def __init__(
        self, plan: Blueprint, rows: FixedSeats | OpenSeats, start: int, stop: int, render_mode: str | None, given: Any
    ) -> None:
        self.plan = plan
        self.rows = self.seats = rows
        self._copies = [GameCopy(plan, index, render_mode, given) for index in range(start, stop)]
        self._own = slice(start, stop)
        self._seed = self._ticks = 0

    def reset(self, seed: int) -> None:
        self._seed, self._ticks = seed, 0
        self.seats.clear(forget=self.plan.one_episode)
        self._lower_flags()
        for _, rows in self.seats.blocks:
            self._mine(rows.info)[...] = np.nan
        digests: Digests = {}
        for copy in self._copies:
            try:
                if not self.plan.one_episode:
                    copy.mark(digests)
                copy.marked_at, copy.actions, copy.earned = 0, bytearray(), 0.0
                self._anchor(copy, 0, digests)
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
                if not self.plan.one_episode and self._ticks - copy.marked_at <= MAX_STEPS:
                    for block, row in copy.due:
                        copy.actions += blocks[block][1].action[row].tobytes()
                ended = copy.game.step([decoded[block][row] for block, row in copy.due])
                self._announce(copy, ended)
                if not (copy.due or self.plan.one_episode):
                    self._begin_next(copy)
                    self._announce(copy, [], rewarded=False)
            except Exception as error:
                error.copy_index = copy.index  # type: ignore[attr-defined]
                raise
        return len(playing)

    def tracks(self) -> list[dict[str, Any]]:
        digests: Digests = {}
        return [
            {
                "anchor": copy.marked_at,
                "anchored_at": copy.anchored_at,
                "ticks": self._ticks,
                "actions": np.frombuffer(bytes(copy.actions), np.uint8),
                "earned": repr(copy.earned),
                "seen": self._seen(copy.game),
            }
            | copy.track(digests)
            for copy in self._copies
        ]

    def replay(self, seed: int, tracks: list[dict[str, Any]], findings: Findings) -> list[Resumption]:
        self._seed, outcomes = seed, []
        for copy, track in zip(self._copies, tracks[self._own], strict=True):
            is_kept = track["ticks"] - track["anchor"] <= MAX_STEPS
            outcomes.append(copy.bring_back(track, partial(self._replay, copy, track) if is_kept else None, findings))
            self._ticks, copy.anchored_at, copy.marked_at = track["ticks"], track["anchored_at"], track["anchor"]
            copy.actions, copy.earned = bytearray(track["actions"].tobytes()), float(track["earned"])
            if outcomes[-1].episodes_go_on:
                self._seat(copy)
        return outcomes

    def carried(self) -> list[Any]:
        digests: Digests = {}
        return [copy.carried(digests) for copy in self._copies]

    def take_carried(self, carried: list[Any]) -> None:
        digests: Digests = {}
        for copy, attributes in zip(self._copies, carried[self._own], strict=False):
            copy.take_carried(attributes, digests)
            if isinstance(self.seats, FixedSeats):
                self._seat(copy)

    def deal(self, seeds: list[int]) -> None:
        """A game goes by the seed of its reset."""

    def set_attr(self, name: str, encoded: str) -> None:
        for copy in self._copies:
            copy.changes.make(copy.env, self._ticks, name, encoded)

    def first_env(self) -> Any:
        return self._copies[0].env

    def render(self) -> Any:
        return self.first_env().render()

    def close(self) -> None:
        for copy in self._copies:
            copy.close()

    def _seat(self, copy: GameCopy) -> None:
        copy.due = [self.seats.place(news.seat, copy.index, copy.env) for news in copy.game.due]

    def _replay(self, copy: GameCopy, track: dict[str, Any]) -> bool:
        """Play a copy's actions since its mark, and say whether the rewards and the last states are the saved ones."""
        game, played, earned = copy.game, io.BytesIO(track["actions"].tobytes()), 0.0
        self._anchor(copy, track["anchor"], {})
        copy.changes.repeat_after(copy.env, track["anchor"])
        for tick in range(track["anchor"] + 1, track["ticks"] + 1):
            actions = []
            for news in game.due:
                codec = self.seats.kind(news.seat, game.env).actions
                action = np.frombuffer(played.read(codec.width * codec.dtype.itemsize), codec.dtype)
                actions.append(codec.decode_rows(action.copy().reshape(1, codec.width))[0])
            for news in (*game.step(actions), *game.due):
                earned += _number(news.reward)
            if not game.due and tick - copy.anchored_at >= ANCHOR_STEPS:
                self._anchor(copy, tick, {})
            elif not game.due:
                game.begin()
            copy.changes.repeat_after(copy.env, tick)
        return (repr(earned), self._seen(game)) == (track["earned"], track["seen"])

    def _mine(self, column: np.ndarray) -> np.ndarray:
        """A view of the rows of these copies."""
        return column.reshape(len(column) // self.plan.count, self.plan.count, *column.shape[1:])[:, self._own]

    def _lower_flags(self) -> None:
        for _, rows in self.seats.blocks:
            self._mine(rows.flags)[...] = self._mine(rows.reward)[...] = False

    def _anchor(self, copy: GameCopy, tick: int, digests: Digests) -> None:
        copy.anchored_at = tick
        copy.begin_tracked(derive_seed(self._seed, copy.index, tick), digests)

    def _begin_next(self, copy: GameCopy) -> None:
        if self._ticks - copy.anchored_at < ANCHOR_STEPS:
            copy.game.begin()
            return
        overdue = self._ticks - copy.marked_at > MAX_STEPS // 2
        if copy.mark({}, sharing=0 if overdue else len(self._copies)):
            copy.marked_at, copy.actions, copy.earned = self._ticks, bytearray(), 0.0
        self._anchor(copy, self._ticks, {})

    def _announce(self, copy: GameCopy, ended: list[News], rewarded: bool = True) -> None:
        """Write a copy's news into the rows of its seats."""
        env, whole, copy.due = copy.game.env, None, []
        for news in (*ended, *copy.game.due):
            seat, _, reward, terminated, truncated, _, _ = news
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
            kind.write(rows.final["state"] if over else rows.state, row, news.seat, observation)
            if kind.states.has_mask or news.mask is not None:
                masks = [observation[MASK]] if kind.states.has_mask else []
                masks += [] if news.mask is None else [news.mask]
                masks += [info[MASK]] if kind.reads_info and MASK in info else []
                info = {**info, MASK: masks[0] if len(masks) == 1 else kind.join_masks(masks)}
        if kind.info.needed or over:
            (kind.info.read_final if over else kind.info.read)(info, rows, row)
        kind.info.check_step(info)

    def _seen(self, game: Game) -> int:
        """A checksum of who is to act, and on what."""
        checksum = 0
        for news in game.due:
            kind = self.seats.kind(news.seat, game.env)
            kind.write(state := np.zeros((1, *kind.states.shape), kind.states.dtype), 0, news.seat, news.observation)
            checksum = zlib.crc32(str(news.seat).encode() + state.tobytes(), checksum)
        return checksum


def _number(reward: Any) -> float:
    return float(reward) if isinstance(reward, float | int) else as_reward(reward)
