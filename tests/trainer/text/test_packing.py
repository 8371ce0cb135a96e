import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shared.rpc.samples import Sample
from trainer.text.packing import pack, split


@st.composite
def samples(draw):
    tokens = draw(st.lists(st.sampled_from([0, 1, 256]), min_size=2, max_size=9))
    positions = sorted(draw(st.sets(st.integers(1, len(tokens) - 1), min_size=1)))
    return Sample.of(tokens, positions, np.zeros(len(positions)), 1)


batches = st.lists(samples(), min_size=1, max_size=12)


@given(batches, st.booleans())
def test_each_target_sees_exactly_its_own_context(batch, share):
    tree = pack(batch, share_prefixes=share)
    nodes = np.arange(len(tree.tokens))
    wanted = [(sample.tokens[:place].tolist(), sample.tokens[place]) for sample in batch for place in sample.positions]
    for node, target, (context, token) in zip(tree.predictors, tree.targets, wanted, strict=True):
        visible = (nodes <= node) & (node < tree.subtree_end)
        assert (tree.tokens[visible].tolist(), target) == (context, token)
        assert tree.depths[visible].tolist() == list(range(len(context)))


@given(batches)
def test_each_distinct_prefix_is_computed_once(batch):
    [ordered] = split(batch, 1000, 1)
    prefixes = {tuple(sample.tokens[: end + 1]) for sample in batch for end in range(sample.positions[-1])}
    assert len(pack(ordered).tokens) == len(prefixes)


@given(batches, st.integers(0, 30), st.integers(1, 4), st.booleans())
def test_micro_batches_fit_lose_nothing_and_divide_among_the_ranks(batch, max_tokens, ranks, share):
    parts = split(batch, max_tokens, ranks, share_prefixes=share)
    assert len(parts) % ranks == 0
    assert sorted(id(sample) for part in parts for sample in part) == sorted(map(id, batch))
    assert all(len(part) <= 1 or len(pack(part, share_prefixes=share).tokens) <= max_tokens for part in parts)


def test_ranks_get_even_shares_of_a_batch_that_one_could_hold():
    batch = [Sample.of([first, 1, 2], [2], [0], 1) for first in range(6)]
    assert [len(part) for part in split(batch, 1000, 3)] == [2, 2, 2]


def test_ranks_get_even_costs_where_attention_makes_long_rollouts_dearer():
    def line(first, length):
        return Sample.of([first] * (length + 1), [length], [0], 1)

    batch = [line(0, 400), *(line(first, 50) for first in range(1, 17))]
    assert sorted(map(len, split(batch, 4096, 2))) == [5, 12]  # 600 tokens each
    assert sorted(map(len, split(batch, 4096, 2, even_depth=100))) == [1, 16]  # costs of 1,200 and 992
