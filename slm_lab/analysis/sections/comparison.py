"""This run beside others, wherever they played the same seats of the same environment."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure

from slm_lab.analysis.curves import across_seeds
from slm_lab.analysis.metrics import improvement_interval, probability_of_improvement
from slm_lab.analysis.page import Block, Note, Plot, Table, first_of
from slm_lab.analysis.plots import COLORS, MAX_PANELS, add_legend, draw_baseline, draw_curve, label_frames, panels
from slm_lab.analysis.run import Run, select
from slm_lab.analysis.sections.learning import ACROSS_SEEDS
from slm_lab.analysis.sections.scores import SCORE_COLUMNS, score_cells, seed_caution
from slm_lab.spec.given import plain_name

MAX_ROWS = 100
DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Side:
    """An agent in an environment, in one of the runs."""

    run: Run
    pair: tuple[int, int]
    name: str

    @property
    def env(self) -> str:
        return plain_name(self.run.evaluated_env(self.pair[1])["name"])

    @property
    def rules(self) -> dict[str, object]:
        """Settings that can change a return, though they leave the environment what it is."""
        env, meta = self.run.evaluated_env(self.pair[1]), self.run.trial_spec.get("meta", {})
        return {f"env.{key}": env.get(key) for key in ("max_frame", "max_generation", "max_t", "wrappers")} | {
            "meta.eval_max_t": meta.get("eval_max_t"),
            "meta.eval_policy": meta.get("eval_policy", "greedy"),
        }


def comparison(run: Run, others: Sequence[Run], is_all: bool) -> Iterator[Block]:
    """`is_all` means that no other section compares the runs, so this one names any run that it cannot compare."""
    if not others:
        return
    contests = _contests(run, others)
    met = {side.run for sides in contests for side in sides}
    for other in (other for other in others if is_all and other not in met):
        reason = "it has no score in an environment of this run (the same name, kwargs and seats)"
        yield Note(f"{other.path.resolve().name} is not compared: {reason}.", warning=True)
    if not contests:
        return
    every = [(side, other) for sides in contests for side in sides for other in sides if side.run is run != other.run]
    duels = every[:MAX_ROWS]
    columns = ["Environment", "This run", "Other run", "Probability that this run wins", "95% interval"]
    yield Table(columns, [_duel(*duel) for duel in duels], text_columns=(0, 1, 2))
    yield from first_of(MAX_ROWS, len(every), "comparisons")
    seeds = min(len(side.run.scores(*side.pair)) for duel in duels for side in duel)
    yield Note(
        "The probability that a seed of this run has a higher latest return than a seed of the other, with ties "
        f"counting half. An interval that includes 0.5 leaves the question open. An interval of no width means "
        f"that every pair of seeds agreed, not that the answer is certain. {seed_caution(seeds)}"
    )
    if differing := sorted({key for side, other in duels for key in side.rules if side.rules[key] != other.rules[key]}):
        yield Note(f"The runs differ in {', '.join(differing)}, so the comparison may not be fair.", warning=True)
    yield Plot("comparison", ACROSS_SEEDS, lambda: _draw(contests[:MAX_PANELS]))
    yield from first_of(MAX_PANELS, len(contests), "environments")
    listed = [side for sides in contests for side in sides][:MAX_ROWS]
    rows = [[side.env, side.name, *score_cells(side.run, *side.pair)] for side in listed]
    yield Table(["Environment", "Run", *SCORE_COLUMNS], rows, text_columns=(0, 1))


def _contests(run: Run, others: Sequence[Run]) -> list[list[Side]]:
    """The sides that can be compared, in groups that each hold this run and another."""
    groups = defaultdict(list)
    for position, compared in enumerate([run, *others], start=1):
        for a, e in (pair for pair in compared.pairs if len(compared.scores(*pair))):
            env = compared.evaluated_env(e)
            game = [env["name"], env.get("kind", "gymnasium"), env.get("kwargs") or {}, compared.seats(a, e)]
            name = f"{position}. {compared.path.resolve().name}" + f", {compared.label(a, e)}" * (
                len(compared.pairs) > 1
            )
            groups[json.dumps(game, sort_keys=True)].append(Side(compared, (a, e), name))
    return [sides for sides in groups.values() if sides[0].run is run and sides[-1].run is not run]


def _duel(side: Side, other: Side) -> list[str]:
    scores = side.run.scores(*side.pair), other.run.scores(*other.pair)
    low, high = improvement_interval(*scores)
    interval = f"{low:.2f} to {high:.2f}" if math.isfinite(low) else "too few seeds"
    return [side.env, side.name, other.name, f"{probability_of_improvement(*scores):.2f}", interval]


def _draw(contests: Sequence[Sequence[Side]]) -> Figure:
    names = list(dict.fromkeys(side.name for sides in contests for side in sides))[: len(COLORS) * len(DASHES)]
    figure, grid = panels([sides[0].env for sides in contests], 2, legend=math.ceil((len(names) + 1) / 3))
    for axes, sides in zip(grid, contests, strict=True):
        for side in (side for side in sides if side.name in names):
            dashes, color = divmod(names.index(side.name), len(COLORS))
            if curve := across_seeds(select(side.run.headline_evaluations, *side.pair), "total_reward", hold=True):
                draw_curve(axes, curve, COLORS[color], side.name, curve.band(), linestyle=DASHES[dashes])
        draw_baseline(axes, sides[0].run.random_return(*sides[0].pair))
        label_frames(axes, "return")
    add_legend(figure, 3)
    return figure
