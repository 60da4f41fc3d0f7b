"""The `play` mode: a person takes a seat in the terminal."""

import sys
from typing import Any

import numpy as np
from gymnasium import spaces

from slm_lab.experiment.runs.matches import Match
from slm_lab.experiment.runs.record import summary_of_use
from slm_lab.space.decoding import observation_of
from slm_lab.space.group import Group
from slm_lab.space.observations import MASK
from slm_lab.space.seeds import derive_seed
from slm_lab.spec.errors import RunError, SpecError, show, suggest

_MARKS = ".XO"


class Person:
    name = "you"

    def play(self, group: Group, rows: np.ndarray, rng: np.random.Generator) -> None:
        space = group.actions.space
        for row in rows.tolist():
            if not isinstance(space, spaces.Discrete):
                raise SpecError(f"a person can play only Discrete actions, and this seat has {space}")
            mask = group.rows.percept["mask"][row] if "mask" in group.rows.percept else np.ones(space.n, bool)
            legal = {str(index + space.start): index for index in np.flatnonzero(mask).tolist()}
            _say(f"\n{_picture(observation_of(group, row), int(space.n))}")
            group.rows.action[row] = legal[
                _ask(f"{group.seats[row // group.copies]}, choose from {' '.join(legal)}: ", legal)
            ]


def play_in_terminal(match: Match, seat: str | None, checkpoint: str | None, games: int | None) -> dict[str, Any]:
    seats = match.settings.survey.seats
    if seat is not None and seat not in seats:
        raise SpecError(f"the game has no seat {show(seat)}. {suggest(seat, seats)}")
    side = next(side for side in match.sides if (seat or seats[0]) in side)
    players, results = (Person(), match.policy(checkpoint)), {"won": 0, "drawn": 0, "lost": 0}
    with match.table(1) as table:
        for number in range(games or 1):
            [margin] = match.margins(table, side, players, derive_seed(match.seed, number))
            results[result := "won" if margin > 0 else "lost" if margin < 0 else "drawn"] += 1
            assert table.loop
            group = next(group for group in table.loop.envs[0].groups if side[0] in group.seats)
            last = observation_of(group, group.seats.index(side[0]), final=True)
            _say(f"\n{_picture(last, group.actions.branches[0])}\nThe game is {result}.")
    return summary_of_use(match.run, "play", []) | results


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _ask(prompt: str, answers: dict[str, int]) -> str:
    while True:
        _say(prompt, end="")
        if not (line := sys.stdin.readline()):
            raise RunError("the input ended before the game did")
        if line.strip() in answers:
            return line.strip()
        _say(f"{show(line.strip())} is not a legal move.")


def _picture(observation: Any, actions: int) -> str:
    """Two planes of 0 and 1 are a board, with the player's own pieces as X. Anything else is shown as it is."""
    if isinstance(observation, dict):
        shown = {key: value for key, value in observation.items() if key != MASK}
        return "\n".join(f"{key}: " * (len(shown) > 1) + _picture(value, actions) for key, value in shown.items())
    planes = np.asarray(observation, dtype=object if isinstance(observation, tuple) else None)
    if planes.ndim != 3 or planes.shape[2] != 2 or not np.isin(planes, (0, 1)).all() or planes.all(2).any():
        return np.array2string(planes, threshold=2000)
    board = np.array(list(_MARKS), object)[planes.astype(int) @ [1, 2]]
    if board.size == actions:  # a move is a square
        board = np.where(board == _MARKS[0], np.arange(actions).reshape(board.shape), board)
    lines = [*board, range(actions)] if board.shape[1] == actions else list(board)
    return "\n".join(" ".join(f"{cell:>{len(str(actions - 1))}}" for cell in line) for line in lines)
