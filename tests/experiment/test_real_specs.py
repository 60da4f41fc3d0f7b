"""SLM Lab's own spec files, where a copy of them is at hand. benchmarks/real_specs.py trains them all."""

import os
from pathlib import Path

import pytest

import slm_lab
from slm_lab.spec.files import SUFFIXES, read_spec_file
from tests.support import ROOT

SAMPLES = Path(os.environ.get("SLM_LAB_SAMPLES", ROOT.parent / "shared" / "samples" / "slm-lab-specs"))
# What the lab lacks or cannot mean, and the environments that no longer exist.
REFUSALS = (
    "the lab has no",
    "more than once",
    "0 would freeze",
    "no longer has",
    "unknown environment",
    '"GlobalAdam"',
    "playground",
)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="set SLM_LAB_SAMPLES to a folder of SLM Lab 4 and 5 specs")
def test_a_real_spec_loads_or_is_refused_for_a_stated_reason():
    loaded = 0
    for file in (file for file in SAMPLES.glob("**/*") if file.suffix in SUFFIXES):
        for name, blocks in read_spec_file(file).items():
            variables = {} if "spec_params" in blocks else {"env": "ALE/Pong-v5", "max_frame": 1000}
            try:
                slm_lab.load_spec(file, name, variables=variables)
                loaded += 1
            except slm_lab.SpecError as error:
                assert any(reason in str(error) for reason in REFUSALS), error
    assert loaded
