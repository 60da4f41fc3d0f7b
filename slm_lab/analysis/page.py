"""What a report is made of. All text here is plain: the template escapes it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure

BLANK = "–"


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Tiles:
    tiles: Sequence[Tile]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Sequence[int] = (0,)  # the others hold numbers


@dataclass(frozen=True)
class Plot:
    name: str  # of its files in graph/, so never taken from a spec
    caption: str
    draw: Callable[[], Figure]


@dataclass(frozen=True)
class Listing:
    title: str
    text: str


Block = Note | Tiles | Table | Plot | Listing


def number(value: float) -> str:
    """Four significant digits, but all of a large number's whole part."""
    if not math.isfinite(value):
        return BLANK
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"


def span(low: float, high: float) -> str:
    return f"{number(low)} to {number(high)}" if math.isfinite(low) else BLANK


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def clipped(text: str, length: int) -> str:
    """Shorten a text by cutting out its middle, since both ends of a dotted path matter."""
    return text if len(text) <= length else f"{text[: (length - 1) // 2]}…{text[-(length // 2) :]}"


def first_of(shown: int, total: int, things: str) -> list[Note]:
    """Says that something was left out, if it was."""
    return [Note(f"These are the first {shown} of {total:,} {things}.")] if total > shown else []
