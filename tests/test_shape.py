"""The shape of the source. `lint-imports` checks its layers."""

import re
from graphlib import TopologicalSorter

import grimp
import pytest

from tests.support import ROOT


def test_no_modules_import_each_other_even_for_types():
    graph = grimp.build_graph("slm_lab", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 200


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\btorch(\.\w+)*\._[a-zA-Z]", "torch_internals.py"),
        (r"\bray\._private", "ray_internals.py"),
        (r"\._(suggest|get_trials|trial_id)\b", "optuna_internals.py"),
        (r"\.(_get_obs|load_game)\b", "ale_internals.py"),
    ],
)
def test_a_librarys_private_names_stand_in_one_module(pattern, home):
    sources = (ROOT / "slm_lab").rglob("*.py")
    assert [path.name for path in sources if re.search(pattern, path.read_text(encoding="utf-8"))] == [home]
