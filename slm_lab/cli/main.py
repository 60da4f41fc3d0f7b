"""The command line. It imports the lab only once the arguments are known to be good."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TextIO

import typer

from slm_lab.spec.errors import RunError, SpecError, show, suggest
from slm_lab.spec.overrides import parse_value, split_assignments

MODES = ("train", "dev", "check")
USAGE = "SPEC_FILE SPEC_NAME MODE"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]})
def run(
    arguments: Annotated[list[str], typer.Argument(metavar=USAGE, show_default=False)],
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="PATH=VALUE", help="Override a key. The value is JSON, else a string."),
    ] = None,
    variables: Annotated[
        list[str] | None, typer.Option("--var", metavar="NAME=VALUE", help="Fill ${NAME} in the spec.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to write. Default: data/<spec name>_<timestamp>.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the summary, and nothing else, on standard output.")
    ] = False,
) -> None:
    """Run a spec. SPEC_FILE is a path, or a shipped file such as demo.json.

    \b
    Modes:
      train   train meta.max_session seeds
      dev     train one seed eagerly, rendered and verbose
      check   validate the spec and show what it builds; train and write nothing

    \b
    Example:
      slm-lab demo.json ppo_cartpole train --set meta.seed=1
    """
    with _exit_status():
        if len(arguments) != 3:
            raise SpecError(f"expected {USAGE}, as in: demo.json ppo_cartpole train. Got: {' '.join(arguments)}")
        file, name, mode = arguments
        if mode not in MODES:
            raise SpecError(f"unknown mode {show(mode)}. {suggest(mode, MODES)}")
        overrides = [(path, parse_value(text)) for path, text in split_assignments(assignments or [], "--set")]
        filled = dict(split_assignments(variables or [], "--var"))
        with _standard_output(reserved=as_json) as output:
            from slm_lab.cli import modes

            result = modes.run(mode, file, name, overrides, filled, out, output if as_json else None)
            if result:
                print(result, file=output)


@contextlib.contextmanager
def _standard_output(reserved: bool) -> Iterator[TextIO]:
    """Standard output. While it is reserved, whatever else prints there, from Python or C, goes to standard error."""
    if not reserved:
        yield sys.stdout
        return
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as output:
        os.dup2(2, 1)
        yield output


@contextlib.contextmanager
def _exit_status() -> Iterator[None]:
    try:
        yield
    except (SpecError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, SpecError) else 1) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(130) from None
    except Exception:
        traceback.print_exc()
        raise typer.Exit(1) from None


def main() -> None:
    app()
