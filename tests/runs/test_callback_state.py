import math
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from videodit.runs.callback_state import dumps, loads

KEYS = st.one_of(st.text(), st.integers(), st.tuples(st.integers(), st.text()))
PLAIN = st.one_of(KEYS, st.none(), st.booleans(), st.floats(allow_nan=False), st.binary())
NESTED = st.recursive(
    PLAIN | st.sets(KEYS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


def there_and_back(value):
    return loads(dumps({"value": value}), torch.device("cpu"))["value"]


@given(NESTED)
def test_nested_plain_values_come_back_equal(value):
    assert there_and_back(value) == value


@pytest.mark.parametrize(
    "value",
    [
        deque([1.5], maxlen=3),
        Counter("aab"),
        OrderedDict(b=1, a=2),
        Path("a/b"),
        math.nan,
        np.float64(0.1),
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
        torch.tensor(math.inf),
        torch.arange(6.0).view(2, 3).T.bfloat16(),
        torch.zeros(0, 2, dtype=torch.bool),
        ["tensor", "0", True],
    ],
    ids=repr,
)
def test_a_value_comes_back_with_its_type(value):
    assert repr(there_and_back(value)) == repr(value)


def test_a_random_generators_state_draws_the_same_numbers():
    first, second = np.random.RandomState(1), np.random.RandomState(2)
    second.set_state(there_and_back(first.get_state()))
    assert first.rand() == second.rand()


def test_any_other_object_is_refused_by_its_class():
    with pytest.raises(TypeError, match="Linear"):
        dumps({"model": [torch.nn.Linear(1, 1)]})
