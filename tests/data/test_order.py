from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from videodit import UserError
from videodit.data.find_shards import spell_out
from videodit.data.order import OnePass, Resampled, Unshuffled
from videodit.data.spec import split_sources
from videodit.data.stream import Mixer

seeds = st.integers(0, 2**32)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any), st.integers(1, 30), seeds)
def test_each_pass_holds_every_sample_once(counts, window, seed):
    order, total = OnePass(counts, window, seed), sum(counts)
    everything = [(shard, n) for shard, count in enumerate(counts) for n in range(count)]
    for start in (0, total, 10**9 * total):
        assert sorted(order.locate(start + n) for n in range(total)) == everything


def test_one_seed_gives_one_order_and_the_next_pass_another():
    def walk(seed, positions):
        order = OnePass([10] * 5, 8, seed)
        return [order.locate(position) for position in positions]

    assert walk(0, range(100)) == walk(0, reversed(range(100)))[::-1]
    assert walk(0, range(50)) != walk(0, range(50, 100))
    assert walk(0, range(50)) != walk(1, range(50))


def test_reads_stay_within_a_few_shards_at_a_time():
    order = OnePass([100] * 50, 100, seed=0)
    assert len({order.locate(position)[0] for position in range(250, 350)}) <= 2


@given(st.lists(st.floats(0, 100), min_size=1, max_size=5).filter(any), seeds)
def test_shares_match_the_weights_and_no_source_skips_or_repeats(weights, seed):
    mixer, counts = Mixer(weights, seed), Counter()
    for position in range(200):
        source, earlier = mixer.locate(position)
        assert earlier == counts[source]
        counts[source] += 1
    assert mixer.counts(200) == [counts[source] for source in range(len(weights))]
    for source, weight in enumerate(weights):
        assert abs(counts[source] - 200 * (weight / sum(weights))) < len(weights)
        assert weight or not counts[source]


def test_a_small_source_is_read_at_batch_one():
    mixer = Mixer([0.95, 0.05], seed=0)
    assert sum(mixer.locate(10**12 + position)[0] for position in range(100)) == 5


@given(st.lists(st.from_regex(r"[a-z]{1,3}(\{[0-9]\.\.[0-9]\}|\{a,b\})?\.tar", fullmatch=True)))
def test_sources_split_only_at_commas_outside_braces(patterns):
    assert split_sources(" , ".join(patterns)) == patterns


def test_unshuffled_is_the_stored_order_again_and_again():
    order = Unshuffled([2, 0, 1], 5, seed=3)
    assert [order.locate(n) for n in range(5)] == [(0, 0), (0, 1), (2, 0), (0, 0), (0, 1)]


def test_resampling_is_uniform_with_replacement_and_local():
    order = Resampled([2, 18], 5, seed=0)
    draws = [order.locate(position) for position in range(20_000)]
    assert len(set(draws[:20])) < 20
    assert list(Counter(draws).values()) == pytest.approx([1000] * 20, rel=0.2)
    order = Resampled([100] * 50, 100, seed=0)
    assert len({order.locate(position)[0] for position in range(300, 400)}) <= 2


@given(st.integers(0, 120), st.integers(0, 30), st.integers(3, 6))
def test_a_range_includes_both_ends_and_keeps_its_padding(first, more, digits):
    numbers = [f"{n:0{digits}d}" for n in range(first, first + more + 1)]
    assert spell_out(f"a-{{{numbers[0]}..{numbers[-1]}}}.tar") == [f"a-{n}.tar" for n in numbers]


@given(st.text("a0-9{},.\\ ", max_size=14))
def test_any_pattern_gives_names_or_a_clear_error(text):
    for pattern in split_sources(text):
        try:
            assert spell_out(pattern)
        except UserError as error:
            assert pattern in str(error)


@pytest.mark.parametrize("pattern", ["a-{0..99999999999}.tar", "{0..999}{0..999}{0..999}.tar"])
def test_an_absurd_pattern_is_refused(pattern):
    with pytest.raises(UserError, match="more than 1,000,000 names"):
        spell_out(pattern)
