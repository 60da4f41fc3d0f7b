import datetime
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, scalar_dtypes

from slm_lab.env.base import Resumption
from slm_lab.spec.errors import SpecError
from slm_lab.spec.values import Unrecorded, decode, encode
from tests.env.habits import Lesson

KEYS = st.integers() | st.text(st.characters(exclude_characters="$")) | st.tuples(st.integers(), st.booleans())
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.dates()
VALUES = st.recursive(
    LEAVES | arrays(scalar_dtypes(), array_shapes(min_dims=0, min_side=0)),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=10,
)


def through_json(value):
    return decode(json.loads(json.dumps(encode(value), allow_nan=False)))


@given(VALUES)
def test_a_value_comes_back_with_its_types(value):
    assert repr(through_json(value)) == repr(value)
    assert encode(encode(value)) == encode(value)


@pytest.mark.parametrize(
    "value",
    [
        {1, (2, 3)},
        frozenset("a"),
        deque([1], 3),
        defaultdict(list, a=[1]),
        OrderedDict(b=1, a=2),
        Counter("aab"),
        np.float32(0.1),
        range(1, 9, 2),
        Path("a/b"),
        datetime.timedelta(1, 2),
        Lesson(1, (2,)),
        Resumption(True),
        SimpleNamespace(a=1),
        AutoresetMode.DISABLED,
        torch.ones(1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_common_types(value):
    assert (type(back := through_json(value)), back) == (type(value), value)


def test_a_large_array_and_generators():
    assert np.array_equal(through_json(large := np.arange(5000.0).reshape(50, 100).T), large)
    for generator in (np.random.default_rng(1), np.random.RandomState(1), random.Random(1)):
        assert through_json(generator).random() == generator.random()


def test_a_class_that_is_more_than_its_fields_is_never_built():
    assert isinstance(decode({"$record": ["subprocess:Popen", {"args": "true"}]}), Unrecorded)
    assert isinstance(decode({"$record": ["not_imported:Thing", {}]}), Unrecorded)
    with pytest.raises(SpecError, match=r"is not a valid \$tuple"):
        decode({"$tuple": 4})
