"""What the user asked for: the command line's arguments, checked against each other."""

import shlex
from pathlib import Path
from typing import Any, NoReturn

from slm_lab.spec.errors import SpecError, from_source, show, suggest
from slm_lab.spec.files import SUFFIXES, read_spec_file
from slm_lab.spec.overrides import parse_value, split_assignments

USAGE = "[SPEC_FILE SPEC_NAME] MODE[@RUN]"
_PICKING = ("trial", "session", "agent", "checkpoint")
# Each way to write a mode, with the options that it takes besides --json and --trust.
_OPTIONS = {
    "train": ("set", "var", "out"),
    "train@": ("set", "var", "out", "checkpoint"),
    "dev": ("set", "var", "out"),
    "search": ("set", "var", "out"),
    "search@": ("set", "var", "out"),
    "check": ("set", "var", "out"),
    "check@": ("set", "var"),
    "eval@": ("set", "var", "out", *_PICKING, "episodes", "seed", "with"),
    "enjoy@": ("set", "var", "out", *_PICKING, "episodes", "seed", "video", "with"),
    "rate@": ("set", "out", "trial", "session", "episodes", "seed", "with"),
    "play@": ("set", "trial", "session", "checkpoint", "episodes", "seed", "seat"),
    "export@": ("out", *_PICKING),
    "extract": ("set", "var", "out", "episodes", "frames", "seed", "policy"),
    "extract@": ("set", "var", "out", *_PICKING, "episodes", "frames", "seed", "policy"),
    "report@": ("out", "with"),
}
MODES = tuple(dict.fromkeys(form.rstrip("@") for form in _OPTIONS))


class Request:
    def __init__(self, arguments: list[str], options: dict[str, Any], trust: bool = False) -> None:
        if len(arguments) in (1, 2) and arguments[0].lower().endswith(SUFFIXES) and not _names_run(arguments[0]):
            _ask_for_the_rest(*arguments)
        if len(arguments) not in (1, 3):
            raise SpecError(f"expected {USAGE}, as in: demo.json ppo_cartpole train. Got: {' '.join(arguments)}")
        self.spec = (arguments[0], _as_text(arguments[1])) if len(arguments) == 3 else None
        self.mode, at, self.run = arguments[-1].partition("@")
        if self.mode not in MODES:
            raise SpecError(f"unknown mode {show(self.mode)}. {suggest(self.mode, MODES)} The form is {USAGE}.")
        if (self.mode + at) not in _OPTIONS or (at and not self.run):
            needed = f"{self.mode}@" in _OPTIONS
            raise SpecError(
                f"{self.mode} needs a run, as in {self.mode}@latest" if needed else f"{self.mode} takes no @RUN"
            )
        if not (self.spec or self.run):
            raise SpecError(f"expected {USAGE}, as in: demo.json ppo_cartpole {self.mode}, or {self.mode}@latest")
        for name, value in options.items():
            if value is not None and name not in _OPTIONS[self.mode + at]:
                advice = " Use --set meta.seed=N." if name == "seed" and "set" in _OPTIONS[self.mode + at] else ""
                raise SpecError(f"{self.mode}{at and '@RUN'} takes no --{name}.{advice}")
        if options["episodes"] and options["frames"]:
            raise SpecError("give --episodes or --frames, and not both")
        if options["policy"] and any(options[name] is not None for name in ("session", "agent", "checkpoint")):
            raise SpecError("--policy replaces the run's policy, so leave out --session, --agent and --checkpoint")
        allowed = ("previous",) if self.mode == "train" else ("best", "last")
        if options["checkpoint"] not in (None, *allowed):
            raise SpecError(f"--checkpoint is {' or '.join(allowed)} here, not {show(options['checkpoint'])}")
        self.overrides = [(path, parse_value(text)) for path, text in split_assignments(options["set"] or [], "--set")]
        self.variables = dict(split_assignments(options["var"] or [], "--var"))
        if self.variables and not self.spec:
            raise SpecError("--var needs a spec file: a run's variables are already filled in. Use --set.")
        self.out: Path | None = options["out"] and options["out"].expanduser()
        self.options, self.trust = options, trust


def _names_run(word: str) -> bool:
    return "@" in word and word.partition("@")[0] in MODES


def _as_text(argument: str) -> str:
    """In an ASCII locale, Python hands over each byte of an accented letter as it is. A spec file has it decoded."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _ask_for_the_rest(file: str, word: str = "train") -> NoReturn:
    """A file came without a spec's name, or without a mode."""
    with from_source(file):
        names = list(read_spec_file(file))
    mode = word if word.partition("@")[0] in MODES else "train"
    example = shlex.join([file, word if word in names else next(iter(names), "NAME"), mode])
    raise SpecError(f"expected {USAGE}, as in: {example}\n  The file's specs: {', '.join(names) or 'none'}.")
