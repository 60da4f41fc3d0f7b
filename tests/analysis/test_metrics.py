from math import isnan, nan, sqrt

import numpy as np
import pandas as pd
import pytest

from slm_lab.analysis import metrics
from slm_lab.analysis.curves import MAX_POINTS, across_seeds


def near(value):
    return pytest.approx(value, nan_ok=True)


@pytest.mark.parametrize(
    ("strengths", "times", "expected"),
    [
        ([10, 30], [100, 200], (0.1 + 0.15) / 40),
        ([30, 10], [100, 200], (0.3 + 0.05) / 40),
        ([5], [50], 1 / 50),
        ([10, 30], [0, 200], 0.15 / 40),
        ([0, 30], [0, 200], 1 / 200),
        ([10, 30], [0, 0], nan),
        ([10, 30], [nan, nan], nan),
        ([10, -10], [100, 200], nan),
        ([-10, -30], [100, 200], nan),
        ([], [], nan),
    ],
)
def test_efficiency(strengths, times, expected):
    assert metrics.efficiency(strengths, times) == near(expected)


@pytest.mark.parametrize(
    ("strengths", "expected"),
    [
        ([1, 2, 2, 3], 1),
        ([10, 30, 20, 40, 35], 1 - 15 / 100),
        ([10, 0], 0),
        ([10, -10], -1),
        ([5], nan),
        ([0, 0, 0], nan),
        ([-1, -5, -2], nan),
    ],
)
def test_stability(strengths, expected):
    assert metrics.stability(strengths) == near(expected)


@pytest.mark.parametrize(
    ("strengths", "expected"),
    [
        ([[1, 5], [1, 5]], 1),
        ([[9, 18], [10, 20], [11, 22]], 1 - 2 * (1 + 2) / 30),
        ([[10], [20]], 1 - 2 * sqrt(50) / 15),
        ([[1, 2, 3]], nan),
        ([[1, -1], [-1, 1]], nan),
        ([[-1], [-3]], nan),
        ([[], []], nan),
    ],
)
def test_consistency(strengths, expected):
    assert metrics.consistency(strengths) == near(expected)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([7], 7),
        ([1, 3], 2),
        ([0, 6, 60], 22),
        ([1000, 2, 4, -50], 3),
        ([100, 0, 10, 20, 50], 80 / 3),
        ([], nan),
    ],
)
def test_interquartile_mean(scores, expected):
    assert metrics.interquartile_mean(scores) == near(expected)


def test_the_interval_is_that_of_a_plain_bootstrap_whatever_the_order():
    generator = np.random.default_rng(3)
    scores = generator.exponential(10, 15)
    plain = [metrics.interquartile_mean(generator.choice(scores, 15)) for _ in range(5000)]
    interval = metrics.interquartile_interval(scores)
    assert interval == pytest.approx(np.quantile(plain, [0.025, 0.975]), rel=0.05)
    assert metrics.interquartile_interval(scores[::-1]) == interval


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([1], (nan, nan)), ([1, 2], (nan, nan)), ([0.1] * 7, (0.1, 0.1)), ([1, 2, 9], (1, 9))],  # 1/27 draw one thrice
)
def test_intervals_of_few_or_equal_seeds(scores, expected):
    assert metrics.interquartile_interval(scores) == near(expected)


@pytest.mark.parametrize(
    ("scores", "others", "expected"),
    [([3, 4], [1, 2], 1), ([1], [2], 0), ([5, 5], [5], 0.5), ([1, 3, 5], [3, 4], 2.5 / 6), ([], [1], nan)],
)
def test_probability_of_improvement(scores, others, expected):
    assert metrics.probability_of_improvement(scores, others) == near(expected)


def test_the_interval_of_improvement_resamples_each_side():
    # The wins are binomial(10, 0.5), whose 2.5% and 97.5% points are 2 and 8.
    assert metrics.improvement_interval([0, 2] * 5, [1, 1, 1]) == near((0.2, 0.8))
    assert metrics.improvement_interval([1, 1, 1], [0, 2] * 5) == near((0.2, 0.8))
    assert all(map(isnan, metrics.improvement_interval([1, 2, 3], [1, 2])))


def test_a_curve_averages_bodies_and_holds_a_seed_that_stopped():
    rows = pd.DataFrame({"session": [0, 0, 1, 1, 1], "frame": [10, 10, 10, 20, 30], "x": [8, 10, 1, nan, 3]})
    np.testing.assert_equal(across_seeds(rows, "x", hold=True).seeds, [[9, 9], [1, 3]])
    curve = across_seeds(rows, "x")
    np.testing.assert_equal([curve.frames, curve.centre(), *curve.band()], [[10, 30], [5, 3], [1, 3], [9, 3]])
    assert across_seeds(rows.assign(x=nan), "x") is None


def test_a_long_curve_is_averaged_into_few_points():
    frames = np.arange(100_000)
    curve = across_seeds(pd.DataFrame({"session": 0, "frame": frames, "x": frames % 2}), "x")
    assert curve.centre() == pytest.approx([0.5] * MAX_POINTS, abs=0.01)
