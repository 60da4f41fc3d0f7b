"""The command line. It imports the lab only once the arguments are known to be good."""

import contextlib
import faulthandler
import io
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from slm_lab.cli.request import USAGE, Request
from slm_lab.spec.errors import MachineError, RunError, SpecError
from slm_lab.workers.process import first_imports

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _number(text: str, least: int = 0) -> Any:
    return typer.Option(metavar="N", min=least, help=text, show_default=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"slm-lab {version('slm-lab')}")
        raise typer.Exit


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
        Path | None,
        typer.Option(metavar="DIR", help="The folder to write. Default: data/<spec name>_<timestamp>, or RUN itself."),
    ] = None,
    trial: Annotated[int | None, _number("Pick a trial of RUN. Default: the best.")] = None,
    session: Annotated[int | None, _number("Pick a session. Default: the best, or for eval all.")] = None,
    agent: Annotated[int | None, _number("Pick an agent.")] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="WHICH", help="The policy: best or last. For train@RUN: previous, to skip a damaged one."),
    ] = None,
    episodes: Annotated[int | None, _number("Episodes to score, show or extract.", least=1)] = None,
    frames: Annotated[int | None, _number("Steps to extract, in place of --episodes.", least=1)] = None,
    policy: Annotated[Path | None, typer.Option(metavar="FILE", help="Extract with an .onnx or .keras model.")] = None,
    seed: Annotated[int | None, _number("The seed of the episodes to score, show or extract.")] = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Record into a .gif or an .mp4.")] = None,
    others: Annotated[
        list[str] | None,
        typer.Option(
            "--with",
            metavar="RUN",
            help="A run to compare with. In a game, an opponent: a run, Random or module:function.",
        ),
    ] = None,
    seat: Annotated[
        str | None, typer.Option(metavar="NAME", help="The seat that you play. Default: the first.")
    ] = None,
    trust: Annotated[bool, typer.Option("--trust", help="Let someone else's run call the code that it names.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the summary, and nothing else, on standard output.")
    ] = False,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Run a spec. SPEC_FILE is a path, or a shipped file such as demo.json. RUN is a run folder, or latest.

    \b
    Modes:
      train        train meta.max_session seeds; train@RUN resumes
      dev          train one seed without compiling, shown and with every logged row
      search       search hyperparameters; search@RUN resumes
      check        validate the spec and show what it builds; train and write nothing
      eval@RUN     score saved policies on fresh episodes
      enjoy@RUN    show or record a saved policy
      rate@RUN     rate a game's policies against each other
      play@RUN     take a seat against the saved policy
      export@RUN   write the policy as ONNX
      extract      record episodes into a dataset; extract@RUN plays a saved policy
      report@RUN   rebuild the report, or compare runs

    \b
    Examples:
      slm-lab demo.json ppo_cartpole train --set meta.seed=1
      slm-lab eval@latest --episodes 100
    """
    with _exit_status():
        options: dict[str, Any] = {
            "set": assignments,
            "var": variables,
            "out": out,
            "trial": trial,
            "session": session,
            "agent": agent,
        }
        options |= {"checkpoint": checkpoint, "episodes": episodes, "seed": seed, "video": video, "with": others}
        options |= {"frames": frames, "policy": policy, "seat": seat}
        request = Request(arguments, options, trust)
        with _standard_output(reserved=as_json) as output:
            with first_imports():
                from slm_lab.cli import modes
            modes.run(request, output, as_json)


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
    except Exception as error:
        if fault := MachineError.behind(error):
            print(f"Error: {fault}", file=sys.stderr)
        else:
            traceback.print_exc()
        raise typer.Exit(1) from None


def main() -> None:
    faulthandler.enable()  # a crash in native code says where it was
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, for what its encoding lacks
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app()
