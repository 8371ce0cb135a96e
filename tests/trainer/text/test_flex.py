"""What a CPU can check of the GPU path: FlexAttention has a forward pass there, but no backward."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters

from shared.modeling.attention import TILE_SIZE, Scoring, TreeAttention, tiles_of
from shared.rpc.samples import Sample
from tests.support.models import make_model
from tests.support.ranks import whole
from tests.support.threads import single_world
from tests.trainer.test_gradients import make_learner
from trainer.text.context import nodes_by_rank
from trainer.text.flex import BLOCK, attend_flex, block_mask, fault_of_flex
from trainer.text.packing import pack, padded


def random_tree(seed):
    rng, samples = np.random.default_rng(seed), []
    for _ in range(rng.integers(1, 4)):
        prompt = rng.integers(20, size=rng.integers(1, 400))
        for _ in range(3):
            tokens = np.concatenate([prompt, rng.integers(20, size=rng.integers(1, 300))])
            samples.append(Sample.of(tokens, range(len(prompt), len(tokens)), np.zeros(len(tokens) - len(prompt)), 1))
    return pack(samples)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.integers(0, 2**32), st.sampled_from([None, 5, 300]))
def test_the_block_mask_skips_no_visible_pair_and_masks_every_hidden_one(seed, window):
    tree = padded(random_tree(seed), BLOCK)
    depths, ends, nodes = torch.tensor(tree.depths), torch.tensor(tree.subtree_end), torch.arange(len(tree.depths))
    visible = (nodes <= nodes[:, None]) & (nodes[:, None] < ends) & (depths[:, None] - depths < (window or 10**6))
    mask = block_mask(depths, ends, window)

    def spread(counts, indices):
        blocks = torch.zeros(indices.shape[2:], dtype=torch.bool)
        for row, count, listed in zip(blocks, counts[0, 0], indices[0, 0], strict=True):
            row[listed[:count]] = True
        return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)

    partial, full = spread(mask.kv_num_blocks, mask.kv_indices), spread(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(full | (partial & mask.mask_mod(0, 0, nodes[:, None], nodes)), visible)
    assert visible.any(1).all() and not (full & partial).any()
    if window is None:
        assert (partial | full)[::BLOCK, ::BLOCK].sum() == visible.view(-1, BLOCK, len(nodes) // BLOCK, BLOCK).any(
            3
        ).any(1).sum()


@pytest.mark.slow
def test_compiled_blocks_with_flex_attention_give_the_tiles_log_probabilities(tmp_path):
    folder = make_model(
        tmp_path, "mixed", num_hidden_layers=10, head_dim=16, layer_types=["sliding_attention", "full_attention"] * 5
    )
    tiles, flex = (make_learner(single_world(), folder, compile=compile).policy for compile in (False, True))
    flex.uses_flex, tree = True, random_tree(0)
    torch._dynamo.reset()  # an earlier test in this process may have compiled the same graphs
    counters.clear()
    with torch.no_grad():
        torch.testing.assert_close(flex(tree, 0.8)[:2], tiles(tree, 0.8)[:2], atol=1e-3, rtol=0)
    # Two kinds of block and the head; transformers' attention wrapper makes the first block compile twice.
    assert not counters["graph_break"] and 3 <= counters["stats"]["unique_graphs"] <= 4
    # A C++ error about cur_qSplitSize is a bug in torch's CPU kernel, set off by the names of `block`'s arguments.
    assert fault_of_flex(flex.model, torch.float32, torch.device("cpu")) is None


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_blocks_are_compiled_whole_under_fsdp_and_give_the_same_gradient(model_of, monkeypatch, recompute):
    graphs, compile = [], torch.compile

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda *args, **options: compile(*args, **options | {"backend": record}))
    monkeypatch.setattr("trainer.text.head._fused", lambda function: function)
    settings, grads = {"dtype": "bfloat16", "activation_checkpointing": recompute}, []
    for is_compiled in (False, True):
        learner = make_learner(single_world(), model_of("llama"), compile=is_compiled, **settings)
        learner.forward_backward([Sample.of([3, 4, 5], [1, 2], [-3, -3], 1)], 1.0)
        grads.append([whole(each.grad) for each in learner.parameters.values()])
    assert max(graph.count("nn.linear(") for graph in graphs) == 7
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("window", [None, 50])
def test_a_ranks_share_of_the_queries_attends_as_in_the_whole_tree(window):
    tree = padded(random_tree(1), 2 * TILE_SIZE)
    depths, ends = torch.tensor(tree.depths), torch.tensor(tree.subtree_end)
    query, *others = (torch.randn(1, heads, len(depths), 16) for heads in (4, 2, 2))
    layer = SimpleNamespace(tree_window=window)
    expected = TreeAttention(tiles_of(depths, ends, depths.device)).attend(layer, query, *others, Scoring())
    for own in torch.from_numpy(nodes_by_rank(tree.size, 2)):
        found = attend_flex(query[:, :, own], *others, block_mask(depths, ends, window, own), Scoring())
        torch.testing.assert_close(found, expected[:, own])


@pytest.mark.parametrize(("cap", "has_sinks"), [(1.5, False), (None, True)])
def test_caps_and_sinks_are_the_same_in_flex_attention_and_in_the_tiles(cap, has_sinks):
    torch.manual_seed(0)
    tree = padded(random_tree(1), BLOCK)
    depths, ends = torch.tensor(tree.depths), torch.tensor(tree.subtree_end)
    inputs = [torch.randn(1, heads, len(depths), 16) for heads in (4, 2, 2)]
    tiles, layer = TreeAttention(tiles_of(depths, ends, depths.device)), SimpleNamespace(tree_window=50)
    expected = tiles.attend(layer, *inputs, scoring := Scoring(0.4, cap, torch.randn(4) if has_sinks else None))
    torch.testing.assert_close(attend_flex(*inputs, block_mask(depths, ends, 50), scoring), expected)
    assert not torch.allclose(expected, tiles.attend(layer, *inputs, Scoring(0.4)), atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_a_compiler_that_fails_at_a_later_length_costs_only_speed(model_of, monkeypatch, caplog, recompute):
    is_broken, compile = [], torch.compile

    def backend(graph, inputs):
        if is_broken:
            raise RuntimeError("no kernel for this length")
        return graph.forward

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda *args, **options: compile(*args, **options | {"backend": backend}))
    monkeypatch.setattr("trainer.text.head._fused", lambda function: function)
    grads = []
    for is_compiled in (True, False):
        learner = make_learner(
            single_world(), model_of("llama"), "bfloat16", compile=is_compiled, activation_checkpointing=recompute
        )
        learner.forward_backward([Sample.of([3, 4, 5], [1, 2], [-3, -3], 1)], 1.0)
        is_broken.append(True)
        learner.policy.uses_flex = is_compiled
        learner.forward_backward([Sample.of([3, 4, 5, 6, 7], [1, 4], [-3, -3], 1)], 1.0)
        grads.append(torch.cat([whole(each.grad).flatten() for each in learner.parameters.values()]))
    assert caplog.text.count("Blocks run uncompiled") == 1 and torch.cosine_similarity(*grads, dim=0) > 0.999
