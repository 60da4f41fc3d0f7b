"""How well self-play and leagues play, against players of known strength.

python benchmarks/games.py tictactoe RUN      # games lost to minimax, on each side
python benchmarks/games.py connect_four RUN   # points taken from a player who wins and blocks
"""

import argparse
from functools import cache
from typing import Any

import numpy as np

import slm_lab
from slm_lab.experiment.assembly.spec import load_playback_spec
from slm_lab.experiment.runs.playback import playback_of
from slm_lab.rollout.policy import Policy
from slm_lab.storage.saved_run import SavedRun

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
SQUARES = frozenset(range(9))


def has_line(pieces: frozenset[int]) -> bool:
    return any(pieces.issuperset(line) for line in LINES)


@cache
def value_of_move(own: frozenset[int], other: frozenset[int], square: int) -> int:
    own |= {square}
    if has_line(own):
        return 1
    return -max((value_of_move(other, own, free) for free in SQUARES - own - other), default=0)


def best_moves(own: frozenset[int], other: frozenset[int]) -> list[int]:
    values = {square: value_of_move(own, other, square) for square in sorted(SQUARES - own - other)}
    return [square for square, value in values.items() if value == max(values.values())]


def minimax(observation: Any, rng: np.random.Generator) -> int:
    """A random one of the best moves."""
    own, other = (frozenset(np.flatnonzero(observation["observation"][..., plane]).tolist()) for plane in (0, 1))
    return int(rng.choice(best_moves(own, other)))


def chances_of_losing(policy: Policy) -> tuple[float, float]:
    """The exact chance that a sampled game against minimax is lost, moving first and moving second."""

    @cache
    def chance(own: frozenset[int], other: frozenset[int], to_move: bool) -> float:
        if has_line(own) or has_line(other) or own | other == SQUARES:
            return has_line(other)
        if not to_move:
            return float(np.mean([chance(own, other | {square}, True) for square in best_moves(other, own)]))
        board = np.array([[square in own, square in other] for square in range(9)], np.int8)
        moves = policy.probabilities({"observation": board.reshape(3, 3, 2), "action_mask": 1 - board.sum(1)})
        return sum(float(moves[square]) * chance(own | {square}, other, False) for square in SQUARES - own - other)

    return chance(frozenset(), frozenset(), True), chance(frozenset(), frozenset(), False)


def makes_four(pieces: np.ndarray, row: int, column: int) -> bool:
    for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
        count = 1
        for sign in (1, -1):
            r, c = row + sign * down, column + sign * right
            while 0 <= r < 6 and 0 <= c < 7 and pieces[r, c]:
                count, r, c = count + 1, r + sign * down, c + sign * right
        if count >= 4:
            return True
    return False


def blocker(observation: Any, mask: np.ndarray, rng: np.random.Generator) -> int:
    """It takes a win, or else blocks one, or else plays at random."""
    board, legal = observation["observation"], np.flatnonzero(mask)
    for plane in (0, 1):
        for column in legal:
            if makes_four(board[..., plane], 5 - board[:, column].sum(), column):
                return int(column)
    return int(rng.choice(legal))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("game", choices=["tictactoe", "connect_four"])
    parser.add_argument("run")
    parser.add_argument("--games", type=int, default=1000, help="on each side")
    arguments = parser.parse_args()
    run, opponent = SavedRun(arguments.run), "minimax" if arguments.game == "tictactoe" else "blocker"
    for policy in ("sample", "greedy"):
        spec = load_playback_spec(run, 0, {"meta.eval_against": f"games:{opponent}", "meta.eval_policy": policy})
        playback = playback_of(run, spec, [run.best_session()], "last")
        with slm_lab.Display():
            playback.evaluate(arguments.games, seed=0)
        [played] = playback.episodes
        for b in (0, 1):
            returns = played["total_reward"][played["b"] == b]
            results = f"lost {np.count_nonzero(returns < 0)} of {len(returns)}, points {(1 + returns.mean()) / 2:.1%}"
            print(f"{policy}, moving {('first', 'second')[b]}: {results}")
    if arguments.game == "tictactoe":
        first, second = chances_of_losing(slm_lab.load_policy(arguments.run, checkpoint="last"))
        print(f"sample, the exact chance of losing a game: {first:.1e} moving first, {second:.1e} moving second")


if __name__ == "__main__":
    main()
