"""Bradley–Terry ratings from a table of results."""

import numpy as np

_RESAMPLES, _ROUNDS = 400, 500


def ratings(points: np.ndarray, games: np.ndarray) -> np.ndarray:
    """On Elo's scale, with player 0 at 0. `points[..., i, j]` are those that i took from its `games[i, j]` with j.

    Each pair that has met gets one more game, a draw, so that a player who never lost has a finite rating.
    """
    won, games = (points + 0.5 * (games > 0)).sum(-1), games + (games > 0)
    logs = np.zeros(won.shape)
    for _ in range(_ROUNDS):  # Newton's method, with short steps while it is far off
        chances = 1 / (1 + np.exp(logs[..., None, :] - logs[..., :, None]))
        links = games * chances * (1 - chances)
        curvature = np.eye(len(games)) * links.sum(-1, keepdims=True) - links
        step = np.linalg.solve(curvature[..., 1:, 1:], (won - (games * chances).sum(-1))[..., 1:, None])[..., 0]
        logs[..., 1:] += step / np.maximum(np.abs(step).max(-1, keepdims=True), 1)
        if np.abs(step).max() < 1e-6:
            break
    return 400 * logs / np.log(10)


def rating_intervals(wins: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """[2, players]: 95% intervals, from resampling the games of each pair. `wins[i, j]` are those of i over j."""
    games = wins + wins.T + draws
    first, second = np.nonzero(np.triu(games))
    counts = np.stack([wins[first, second], draws[first, second], wins[second, first]], 1)
    totals = counts.sum(1)
    again = np.random.default_rng(0).multinomial(totals, counts / totals[:, None], (_RESAMPLES, len(totals)))
    points = np.zeros((_RESAMPLES, *games.shape))
    points[:, first, second] = again[..., 0] + again[..., 1] / 2
    points[:, second, first] = totals - points[:, first, second]
    return np.quantile(ratings(points, games), [0.025, 0.975], axis=0)
