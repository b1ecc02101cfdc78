from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from videodit.data.mixing import Mixer
from videodit.data.order import ShuffledOrder
from videodit.data.patterns import split_sources

seeds = st.integers(0, 2**32)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 30), seeds)
def test_each_pass_holds_every_sample_once(counts, window, seed):
    order, total = ShuffledOrder(counts, window, seed), sum(counts)
    everything = [(shard, n) for shard, count in enumerate(counts) for n in range(count)]
    for start in (0, total, 10**9 * total):
        assert sorted(order.locate(start + n) for n in range(total)) == everything


def test_one_seed_gives_one_order_and_the_next_pass_another():
    def walk(seed, positions):
        order = ShuffledOrder([10] * 5, 8, seed)
        return [order.locate(position) for position in positions]

    assert walk(0, range(100)) == walk(0, reversed(range(100)))[::-1]
    assert walk(0, range(50)) != walk(0, range(50, 100))
    assert walk(0, range(50)) != walk(1, range(50))


def test_reads_stay_within_a_few_shards_at_a_time():
    order = ShuffledOrder([100] * 50, 100, seed=0)
    assert len({order.locate(position)[0] for position in range(250, 350)}) <= 2


@given(st.lists(st.floats(0, 100), min_size=1, max_size=5).filter(any), seeds)
def test_shares_match_the_weights_and_no_source_skips_or_repeats(weights, seed):
    mixer, counts = Mixer(weights, seed), Counter()
    for position in range(200):
        source, earlier = mixer.locate(position)
        assert earlier == counts[source]
        counts[source] += 1
    for source, weight in enumerate(weights):
        assert abs(counts[source] - 200 * (weight / sum(weights))) < len(weights)
        assert weight or not counts[source]


def test_a_small_source_is_read_at_batch_one():
    mixer = Mixer([0.95, 0.05], seed=0)
    assert sum(mixer.locate(10**12 + position)[0] for position in range(100)) == 5


@given(st.lists(st.from_regex(r"[a-z]{1,3}(\{[0-9]\.\.[0-9]\}|\{a,b\})?\.tar", fullmatch=True)))
def test_sources_split_only_at_commas_outside_braces(patterns):
    assert split_sources(" , ".join(patterns)) == patterns
