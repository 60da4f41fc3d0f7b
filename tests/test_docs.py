"""The manual's examples run, and its generated page is current."""

import json
import logging
import re
import runpy
import shlex
import sys
from contextlib import closing

import nbclient
import nbformat
import numpy as np
import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab.cli.main import app
from slm_lab.experiment.session.diagnosis import Performance, diagnose
from slm_lab.spec.settings import with_defaults
from tests.resuming import finished, outcome, stop_at
from tests.support import ROOT, run_cli, session_of

DOCS = ROOT / "docs"


def fenced(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)


def test_the_reference_is_current():
    render = runpy.run_path(str(DOCS / "make_reference.py"))["render"]
    assert (DOCS / "spec-reference.md").read_text() == render(), "run: python docs/make_reference.py"


def test_the_python_reference_has_every_public_name():
    assert sorted(re.findall(r"^::: slm_lab\.(\w+)$", (DOCS / "python-reference.md").read_text(), re.M)) == dir(slm_lab)


def test_the_readme_example(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    [code] = fenced("../README.md", "python")
    (tmp_path / "example.py").write_text(code.replace("50_000", "2000, seed=0"))
    assert runpy.run_path("example.py")["action"] == 1  # the pole leans to the right


def test_the_picture_has_the_bodies_of_its_spec():
    [blocks] = json.loads(*fenced("aeb-space.md", "json")).values()
    with closing(session_of(blocks)) as session:
        built = [str(tuple(body.aeb)) for body in session.aeb_space.bodies]
    assert sorted(re.findall(r"\(\d, \d, \d\)", (DOCS / "aeb-space.svg").read_text())) == sorted(built)


def test_the_quoted_diagnosis_is_the_one_that_the_lab_gives():
    kind, text = diagnose(Performance(0.0, np.zeros(10), 0.0, 0.0, has_collapsed=False), lambda: 0.0)
    page = " ".join((DOCS / "not-learning.md").read_text().split())
    assert text in page and f"| `{kind}` |" in page


def test_the_yaml_example_is_the_json_one(tmp_path):
    for language in ("json", "yaml"):
        (tmp_path / f"mine.{language}").write_text(fenced("specs.md", language)[0])
    from_json, from_yaml = (slm_lab.load_spec(path, "mine").to_json() for path in sorted(tmp_path.iterdir()))
    assert from_json == from_yaml


def test_the_extractor_example(tmp_path):
    (tmp_path / "example.py").write_text(*fenced("datasets.md", "python"))
    names = runpy.run_path(tmp_path / "example.py")
    assert (len(names["means"]), names["table"].length[3]) == (4, len(names["episode"]))


def test_the_python_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text("\n".join(fenced("specs.md", "python") + fenced("policies.md", "python")))
    names = runpy.run_path("example.py")
    assert names["live"][0, 0, 0].equals(names["stored"][0, 0, 0])
    assert names["reward"] == 1


@pytest.mark.parametrize("spec", fenced("extending.md", "json"), ids=lambda spec: next(iter(json.loads(spec))))
def test_the_example_components_solve_their_task(spec, tmp_path):
    (tmp_path / "mine.py").write_text("\n".join(fenced("extending.md", "python")))
    (tmp_path / "mine.json").write_text(spec)
    done = run_cli("mine.json", *json.loads(spec), "train", "--json", "--set", "meta.seed=0", cwd=tmp_path)
    assert json.loads(done.stdout)["sessions"][0]["bodies"][0]["eval_return"] == 1


def test_getting_started(tmp_path, monkeypatch):
    """In this process, and on one core, which spares a start of torch for each command and worker."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    page = "getting-started.md"
    for name, text in zip(("corridor.py", "weighted.py", "cell.py"), fenced(page, "python"), strict=True):
        (tmp_path / name).write_text(text)
    for name, text in zip(("corridor.json", "tune.json"), fenced(page, "json"), strict=True):
        (tmp_path / name).write_text(text)
    for line in "".join(fenced(page, "sh")).splitlines():
        done = CliRunner().invoke(app, shlex.split(line)[1:])
        assert done.exit_code == 0, f"{line}\n{done.output}"

    for run in ("ppo", "weighted"):
        sessions = json.loads((tmp_path / "data" / run / "summary.json").read_text())["sessions"]
        assert [session["score"] for session in sessions] == [-5] * 3
    assert (tmp_path / "data/weighted/graph/comparison.png").exists()
    assert 1 <= slm_lab.load_spec("data/tune/best_spec.json", "tune").agent[0].algorithm.temperature <= 100
    names = runpy.run_path("cell.py")
    assert (names["scores"], names["curve"].total_reward.iloc[-1], names["action"]) == ([-5, -5], -5, 1)
    assert logging.getLogger("slm_lab").propagate


def test_the_callback_example(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(*fenced("callbacks.md", "python"))
    run = runpy.run_path("example.py")["run"]
    assert run.summary["sessions"][0]["frames"] < 50_000
    assert slm_lab.load_run(run, "train")[0, 0, 0].pole_length.max() == pytest.approx(0.7)


def test_the_notebook_runs_in_a_kernel_with_a_progress_bar(tmp_path):
    notebook = nbformat.read(DOCS / "a-day.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("FRAMES = 100_000", "FRAMES = 1_200").replace("seeds=3", "seeds=1")
    nbclient.execute(notebook, cwd=tmp_path)
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "data:image/png" in shown and "display_data" in shown
    assert list(tmp_path.glob("data/*/export/*.onnx")) and list(tmp_path.glob("data/*/comparison.tex"))


def test_every_public_name_loads_and_completes():
    assert dir(slm_lab) == sorted(slm_lab.__all__)
    assert [getattr(slm_lab, name).__name__ for name in slm_lab.__all__] == slm_lab.__all__


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize(("name", "frames"), [("predicting", 600), ("c51", 1100)])
def test_the_example_algorithms_compile_and_resume_exactly(name, frames, tmp_path, monkeypatch, no_report, caplog):
    (tmp_path / "documented.py").write_text("\n".join(fenced("extending.md", "python")))
    monkeypatch.syspath_prepend(tmp_path)
    [blocks] = [
        json.loads(text.replace("mine:", "documented:"))[name]
        for text in fenced("extending.md", "json")
        if f'"{name}"' in text
    ]
    blocks = with_defaults(
        blocks, {"env": {"max_frame": frames}, "meta": {"seed": 0, "compile": True, "eval_episodes": 1}}
    )
    stop_at(frames - 90, session_of(blocks, tmp_path / "run").run, monkeypatch)
    [entry] = slm_lab.Trial.resume(tmp_path / "run").run()["sessions"]
    assert outcome(tmp_path / "run") == finished(blocks, tmp_path / "whole")
    assert len(entry["compiled"]) == 2 and "eagerly" not in caplog.text
