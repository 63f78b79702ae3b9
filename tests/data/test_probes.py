import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotstack.data.probes import PROBES, insert_probes
from slotstack.data.seeding import SeededGenerator

FIRST_ID = 1000


def answer(name, row, p):
    """The definition of each probe, on the row as the model sees it."""
    if name == "self":
        return row[p]
    if name == "first":
        return row[0]
    if name == "dup":
        assert row[p - 1] < FIRST_ID
        return row[max(q for q in range(p - 1) if row[q] == row[p - 1]) + 1]
    lag = 1 if name == "prev" else int(name[1:])
    assert p >= lag
    return row[p - lag]


@given(
    context=st.sampled_from([1, 2, 3, 16, 17, 40, 129, 600]),
    rate=st.sampled_from([0, 0.002, 0.04, 0.1]),
    alphabet=st.sampled_from([2, 30, 1000]),
    seed=st.integers(0, 99),
)
def test_every_target_is_right(context, rate, alphabet, seed):
    windows = np.random.default_rng(seed).integers(alphabet, size=(6, context + 1))
    inputs, targets = insert_probes(windows, rate, FIRST_ID, SeededGenerator(seed))
    for window, row, row_targets in zip(windows, inputs.tolist(), targets, strict=True):
        is_text = np.array(row) < FIRST_ID
        kept = is_text.sum()
        assert np.array_equal(np.array(row)[is_text], window[:kept])
        assert np.array_equal(row_targets[is_text], window[1 : kept + 1])
        for p in np.flatnonzero(~is_text):
            name = PROBES[row[p] - FIRST_ID]
            assert row_targets[p] == answer(name, row, p)
            assert name == "self" or row_targets[p] < FIRST_ID


@pytest.mark.parametrize(
    ("context", "rate", "kinds"), [(1024, 0.002, 7), (1024, 0.05, 7), (160, 0.04, 6), (16, 0.02, 4)]
)
def test_the_kinds_that_fit_share_the_rate_equally(context, rate, kinds):
    rows = int(14_000 / rate / context)
    windows = np.random.default_rng(0).zipf(1.3, size=(rows, context + 1)) % min(context, FIRST_ID)
    inputs, _ = insert_probes(windows, rate, FIRST_ID, SeededGenerator(0))
    counts = np.bincount(inputs[inputs >= FIRST_ID] - FIRST_ID, minlength=len(PROBES))
    assert counts.sum() / inputs.size == pytest.approx(rate, rel=0.01)
    assert counts[:kinds] == pytest.approx(counts.sum() / kinds, rel=0.07)
    assert not counts[kinds:].any()


def test_a_batch_too_small_for_a_whole_probe_still_gets_its_share():
    windows = np.tile(np.arange(51) % 5, (2, 1))
    counts = [
        (insert_probes(windows, 0.002, 9, SeededGenerator(step))[0] >= 9).sum()
        for step in range(2000)
    ]
    assert np.mean(counts) == pytest.approx(0.2, rel=0.12)
