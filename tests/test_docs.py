"""The manual's examples run, and its generated page is current."""

import json
import re
import runpy

import pytest

from tests.support import ROOT, run_cli

DOCS = ROOT / "docs"


def fenced(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)


def test_the_reference_is_current():
    render = runpy.run_path(DOCS / "make_reference.py")["render"]
    assert (DOCS / "spec-reference.md").read_text() == render(), "run: python docs/make_reference.py"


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


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
