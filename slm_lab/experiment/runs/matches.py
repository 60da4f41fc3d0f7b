"""Matches between a run's policies and other players, and the `rate` mode."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from slm_lab.agent.algorithm.random import Random
from slm_lab.agent.blocks import AlgorithmSettings
from slm_lab.agent.context import Context
from slm_lab.analysis.files import ReportFiles
from slm_lab.analysis.ratings import rating_intervals, ratings
from slm_lab.compute.threads import torch_settings
from slm_lab.env.base import Purpose
from slm_lab.experiment.assembly.games import surveyed
from slm_lab.experiment.assembly.spec import Spec
from slm_lab.experiment.runs.record import summary_of_use
from slm_lab.experiment.session.parts import with_settled_envs
from slm_lab.rollout.allowance import EVAL_MAX_T, Allowance
from slm_lab.rollout.evaluation import Evaluator, Rules
from slm_lab.rollout.opponents import Opponent, RandomOpponent, SavedOpponent, learners_of, make_opponent, read_opponent
from slm_lab.space.seeds import derive_seed
from slm_lab.spec.errors import SpecError
from slm_lab.storage.checkpoints import Checkpoints
from slm_lab.storage.files import as_csv, as_text_cell
from slm_lab.storage.saved_run import SavedRun, session_path

log = logging.getLogger(__name__)

GAMES = 32  # of each pair, on each side
_MOST_MEMBERS = 10  # of a pool, at even steps
_FEWEST_WINS = 0.05  # of a side's decided games, if a single game is to have a winner


class Match:
    """The first game of one of a run's sessions."""

    def __init__(self, run: SavedRun, entry: dict[str, Any], spec: Spec, seed: int | None) -> None:
        self.run, self.entry = run, entry
        self.seed = derive_seed(entry["seed"] if seed is None else seed, "match")
        with spec.explaining():
            self._spec = spec = with_settled_envs(spec, dict(enumerate(run.policy(entry, "last")["agents"])))
            games = [(e, env) for e, env in enumerate(map(surveyed, spec.env)) if env.survey.seats]
        if not games:
            raise SpecError(f"{run.path} has no PettingZoo game with a fixed set of seats")
        self._e, self.settings = games[0]
        self.sides, self.samples = self.settings.survey.sides, spec.meta.eval_policy == "sample"

    def policy(self, checkpoint: str | None) -> SavedOpponent:
        return SavedOpponent(checkpoint or "the policy", learners_of(self.run, self.entry, checkpoint), self.samples)

    def pool(self) -> dict[int, SavedOpponent]:
        """Some of the earlier selves in its league, by their frames."""
        folder = session_path(self.run.path, self.entry["trial"], self.entry["session"]) / "checkpoint"
        with closing(Checkpoints(folder)) as checkpoints:
            leagues = (checkpoints.load(fall_back=True) or {"session": {}})["session"].get("leagues")
        if not leagues:
            return {}
        members, [saved, *_] = leagues[0]["pool"]["members"], self.policy("last").agents
        picked = np.linspace(0, len(members) - 1, min(len(members), _MOST_MEMBERS)).round().astype(int)
        return {
            member["frame"]: SavedOpponent(
                f"self at {member['frame']}", [saved | {"weights": member["weights"]}], self.samples
            )
            for member in (members[index] for index in picked)
        }

    @contextmanager
    def table(self, games: int) -> Iterator[Evaluator]:
        """Where all seats are to be taken by opponents."""
        seating = self._spec.seatings()[self._e]
        idle = dict.fromkeys(seating.counts, Random(AlgorithmSettings(name="Random"), Context.empty()))
        purpose = Purpose(1, self.seed, True)
        allowance = Allowance(self._spec.meta.eval_max_t or self.settings.step_limit() or EVAL_MAX_T)
        evaluator = Evaluator(
            idle, self.settings, self._e, seating, purpose, games, allowance, Rules(drops_repeats=True)
        )
        with torch_settings(1), closing(evaluator):
            yield evaluator

    def margins(
        self,
        table: Evaluator,
        side: Sequence[str],
        players: tuple[Opponent, Opponent],
        seed: int,
    ) -> np.ndarray:
        """For each game, by how much the first player on this side has out-scored the second on all others."""
        lineup = {seat: players[seat not in side] for seat in self.settings.survey.seats}
        played = table.run_lineup(lineup, seed, table.episodes)
        assert table.loop
        bodies = {
            (group.a, b)
            for group in table.loop.envs[0].groups
            for b, seat in zip(group.slots, group.seats, strict=True)
            if seat in side
        }
        is_first = np.array([body in bodies for body in zip(played["a"].tolist(), played["b"].tolist(), strict=True)])
        shares = np.where(is_first, 1 / len(side), -1 / (len(lineup) - len(side)))
        return np.bincount(played["game"], shares * played["total_reward"]).round(9)


def rate(match: Match, others: Sequence[str], games: int | None, out: Path | None) -> dict[str, Any]:
    """Play every pair on every side, and write `ratings.csv` and `crossplay.csv`."""
    frames: dict[Opponent, int | None] = {RandomOpponent(): None}
    frames |= {opponent: frame for frame, opponent in match.pool().items()}
    frames[match.policy("last")] = match.entry["frames"]
    if (best := match.entry.get("best")) and best["frame"] != match.entry["frames"]:
        frames[match.policy("best")] = None
    for name in dict.fromkeys(other for other in others if other != "Random"):
        opponent = make_opponent(name, read_opponent(name, match.run.trust), match.samples)
        opponent.name = name if opponent.name in [player.name for player in frames] else opponent.name
        frames[opponent] = None
    players = list(frames)
    log.info("%d players meet in %d pairs.", len(players), len(players) * (len(players) - 1) // 2)
    margins: dict[tuple[int, int], list[np.ndarray]] = {}  # of the first of each pair, in each seating
    leads: list[list[np.ndarray]] = [[] for _ in match.sides]  # of whoever had each side
    with match.table(games or GAMES) as table:
        for i, j in combinations(range(len(players)), 2):
            for number, side in enumerate(match.sides):
                for first, second in [(i, j), (j, i)][: 1 + (len(match.sides) > 2)]:
                    seed = derive_seed(match.seed, first, second, number)
                    leads[number].append(match.margins(table, side, (players[first], players[second]), seed))
                    margins.setdefault((i, j), []).append(leads[number][-1] * (1 if first == i else -1))
    if is_lopsided := any(map(_is_hopeless, leads)):
        log.info("One side hardly ever has the higher return, so each result adds up a game on every side.")
    wins, draws = np.zeros((2, len(players), len(players)), np.int64)
    for (i, j), of_pair in margins.items():
        results = np.sum(np.broadcast_arrays(*of_pair), 0).round(9) if is_lopsided else np.concatenate(of_pair)
        wins[i, j], wins[j, i] = np.count_nonzero(results > 0), np.count_nonzero(results < 0)
        draws[i, j] = draws[j, i] = np.count_nonzero(results == 0)
    return _write_ratings(match, frames, wins, draws, out)


def _is_hopeless(leads: list[np.ndarray]) -> bool:
    """Whether a side is behind whoever plays it, as a hunter's prey is. Its lead then says nothing of who is better."""
    margins = np.concatenate(leads)
    return bool(np.count_nonzero(margins > 0) < _FEWEST_WINS * np.count_nonzero(margins))


def _write_ratings(
    match: Match, frames: Mapping[Opponent, int | None], wins: np.ndarray, draws: np.ndarray, out: Path | None
) -> dict[str, Any]:
    names, games = [player.name for player in frames], wins + wins.T + draws
    figures = zip(
        names,
        frames.values(),
        ratings(wins + draws / 2, games).tolist(),
        *rating_intervals(wins, draws).tolist(),
        strict=True,
    )
    columns = ("player", "frame", "rating", "low", "high")
    rated = sorted((dict(zip(columns, row, strict=True)) for row in figures), key=lambda row: -row["rating"])
    pairs = [
        (
            names[i],
            names[j],
            games[i, j],
            wins[i, j],
            draws[i, j],
            wins[j, i],
            (wins[i, j] + draws[i, j] / 2) / games[i, j],
        )
        for i, j in np.argwhere(games)
    ]
    tables: dict[str, list[Any]] = {
        "ratings.csv": [columns, *(row.values() for row in rated)],
        "crossplay.csv": [("player", "opponent", "games", "wins", "draws", "losses", "score"), *pairs],
    }
    folder = out or match.run.path
    files = ReportFiles(folder, is_run=folder.exists() and folder.samefile(match.run.path))
    for name, rows in tables.items():
        files.add(name, as_csv(map(as_text_cell, row) for row in rows))
    files.write()
    from slm_lab.analysis.report import write_report

    written = [*(folder / name for name in tables), write_report(match.run.path, out=folder)]
    return summary_of_use(match.run, "rate", []) | {"ratings": rated, "files": list(map(str, written))}
