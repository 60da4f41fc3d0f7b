"""Showing a library's warning once, however many copies and processes give it."""

import warnings
from typing import Any

Warned = tuple[str, str, str, int]  # the text, the name of its category, and the file and line that it comes from


class _Once:
    """Stands in for `warnings.showwarning`. Python's own memory of warnings is wiped whenever a filter changes."""

    def __init__(self, show: Any) -> None:
        self._show, self._shown = show, set[tuple[str, str]]()

    def __call__(self, message: Warning | str, category: type[Warning], *rest: Any, **options: Any) -> None:
        if (key := (str(message), category.__name__)) not in self._shown:
            self._shown.add(key)
            self._show(message, category, *rest, **options)


def show_warnings_once() -> None:
    """From now on, in this process."""
    if not isinstance(warnings.showwarning, _Once):
        warnings.showwarning = _Once(warnings.showwarning)


def collect_warnings() -> list[Warned]:
    """In a worker: from now on, each new warning goes into this list, and is not printed."""
    warned: list[Warned] = []

    def keep(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
        warned.append((str(message), category.__name__, filename, lineno))

    warnings.showwarning = _Once(keep)
    return warned


def show_warning(text: str, category: str, filename: str, lineno: int) -> None:
    """Show what a worker has collected. Its category may be of a library that this process has not imported."""
    show_warnings_once()
    warnings.showwarning(text, type(category, (Warning,), {}), filename, lineno)
