"""Which rows belong to which seat."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slm_lab.env.info import InfoReader, MaskJoiner, shows_mask
from slm_lab.env.settings import SteppedSettings
from slm_lab.space.actions import ActionCodec
from slm_lab.space.layout import MAX_BODIES
from slm_lab.space.observations import StateCodec
from slm_lab.space.portable import pack_space, unpack_space
from slm_lab.space.roster import Roster
from slm_lab.space.rows import Allocator, Extras, Rows
from slm_lab.space.seat_ids import space_with_seat, with_seat
from slm_lab.space.seating import Seating
from slm_lab.spec.errors import RunError
from slm_lab.storage.state import restore


class Kind:
    """What the seats of one agent that share spaces have in common."""

    def __init__(self, a: int, observations: Any, actions: Any, shared: "Kinds") -> None:
        self.a, self.actions = a, ActionCodec(actions)
        settings, self.spaces = shared.settings, (observations, actions)
        self._seat_ids = {seat: index for index, seat in enumerate(shared.seat_ids.get(a, ()))}
        has_mask = shows_mask(observations, actions, settings.mask_sources)
        observations = space_with_seat(observations, len(self._seat_ids)) if self._seat_ids else observations
        self.states = StateCodec(observations, has_mask, settings.byte_scaling)
        self.reads_info = "info" in settings.mask_sources
        masked = has_mask or (shared.masked and bool(self.actions.branches))
        self.info = InfoReader(settings.info_keys, self.actions, masked, False, self.reads_info)
        self.join_masks = MaskJoiner(actions).join
        self.global_states = shared.global_states if a in shared.centralized else None

    def write(self, states: np.ndarray, row: int, seat: Hashable, observation: Any) -> None:
        if self._seat_ids:
            observation = with_seat(self.states.space, observation, self._seat_ids[str(seat)])
        self.states.write(states, row, observation)

    def allocate(self, count: int, zeros: Allocator = np.zeros) -> Rows:
        whole = self.global_states
        extras: Extras = self.info.extras | ({"global_state": (whole.shape, whole.dtype)} if whole else {})
        return Rows.allocate(count, self.states, self.actions, extras, self.info.width, zeros)


@dataclass
class Kinds:
    """The kinds of seat that have been met, and what is needed to describe another."""

    settings: SteppedSettings
    masked: bool  # whether infos or a method give action masks
    global_states: StateCodec | None
    centralized: frozenset[int]  # the agents that are shown the global state
    seat_ids: Mapping[int, Sequence[str]]
    met: list[Kind] = field(default_factory=list)

    def find(self, a: int, observations: Any, actions: Any) -> Kind:
        for kind in self.met:
            if kind.a == a and kind.spaces == (observations, actions):
                return kind
        self.met.append(Kind(a, observations, actions, self))
        return self.met[-1]


Block = tuple[Kind, Rows]  # one group's


class FixedSeats:
    """Each seat has its body from the start."""

    def __init__(self, blocks: list[Block], names: list[list[Hashable]], copies: int) -> None:
        self.blocks = blocks
        self._places = {
            seat: (block, index * copies) for block, of_block in enumerate(names) for index, seat in enumerate(of_block)
        }

    def place(self, seat: Hashable, copy: int, env: Any) -> tuple[int, int]:
        """The block of a seat, and its row there."""
        try:
            block, row = self._places[seat]
        except KeyError:
            raise RunError(f"{seat!r} is in the game, but is not among its possible_agents") from None
        return block, row + copy

    def kind(self, seat: Hashable, env: Any) -> Kind:
        return self.blocks[self._places[seat][0]][0]

    def vacate(self, seat: Hashable, copy: int) -> None:
        """The seat's episode has ended."""

    def next_tick(self) -> None:
        pass

    def clear(self, forget: bool) -> None:
        """All games start afresh."""


class OpenSeats:
    """Seats come and go under ever new names. Each takes a free body as a new life, and bodies are added as needed."""

    def __init__(self, kinds: Kinds, seating: Seating, copies: int, on_block: Callable[[Kind, Rows], None]) -> None:
        self._kinds, self._seating, self._copies, self._on_block = kinds, seating, copies, on_block
        self.blocks: list[Block] = []
        self._rosters: dict[Kind, Roster] = {}
        self._bodies: dict[Kind, list[tuple[int, int]]] = {}  # the block and first row of each slot of a roster
        self._seated: list[dict[str, list[int]]] = [{} for _ in range(copies)]  # each copy's seats: block and row
        self._leaving: list[list[Any]] = []  # a body keeps its last episode's end for one tick
        self._lives = 0

    def add_block(self, kind: Kind, bodies: int) -> None:
        if sum(roster.size for roster in self._rosters.values()) + bodies > MAX_BODIES:
            raise RunError(f"its seats need more than the limit of {MAX_BODIES:,} bodies")
        rows = kind.allocate(bodies * self._copies)
        rows.info[:], rows.life[:] = np.nan, -1
        self._rosters.setdefault(kind, Roster()).size += bodies
        self._bodies.setdefault(kind, []).extend((len(self.blocks), body * self._copies) for body in range(bodies))
        self.blocks.append((kind, rows))
        self._on_block(kind, rows)

    def place(self, seat: Hashable, copy: int, env: Any) -> tuple[int, int]:
        name, seated = str(seat), self._seated[copy]
        if name not in seated:
            kind = self.kind(seat, env)
            roster = self._rosters.setdefault(kind, Roster())
            slot, newcomer = roster.enter(name)
            if slot == roster.size:
                self.add_block(kind, max(slot, 1))
            block, row = self._bodies[kind][slot]
            if newcomer:
                self.blocks[block][1].life[row : row + self._copies] = self._lives
                self._lives += 1
            seated[name] = [block, row + copy]
        block, row = seated[name]
        return block, row

    def kind(self, seat: Hashable, env: Any) -> Kind:
        return self._kinds.find(self._seating.owner(str(seat)), env.observation_space(seat), env.action_space(seat))

    def vacate(self, seat: Hashable, copy: int) -> None:
        self._leaving.append([str(seat), self._seated[copy].pop(str(seat))[0]])

    def next_tick(self) -> None:
        for name, block in self._leaving:
            self._rosters[self.blocks[block][0]].leave(name)
        self._leaving = []

    def clear(self, forget: bool) -> None:
        for copy, seated in enumerate(self._seated):
            for name in list(seated):
                self.vacate(name, copy)
        self.next_tick()
        for roster in self._rosters.values() if forget else ():
            roster.forget()

    def get_state(self) -> dict[str, Any]:
        blocks = [
            [kind.a, pack_space(kind.states.space), pack_space(kind.actions.space), len(rows) // self._copies]
            for kind, rows in self.blocks
        ]
        rosters = list(self._rosters.values())
        return {
            "blocks": blocks,
            "rosters": rosters,
            "seated": self._seated,
            "leaving": self._leaving,
            "lives": self._lives,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        for a, observations, actions, bodies in state["blocks"][len(self.blocks) :]:
            self.add_block(self._kinds.find(a, unpack_space(observations), unpack_space(actions)), bodies)
        restore(list(self._rosters.values()), state["rosters"])
        self._seated, self._leaving, self._lives = state["seated"], state["leaving"], state["lives"]
