"""What a CPU can check of the GPU path: FlexAttention has a forward pass there, but no backward."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters

from shared.rpc.samples import Sample
from tests.support.models import make_model
from tests.support.ranks import whole
from tests.support.threads import single_world
from tests.trainer.test_gradients import make_learner
from trainer.text.flex import BLOCK, block_mask, fault_of_flex
from trainer.text.packing import pack, padded


def random_tree(seed):
    rng, samples = np.random.default_rng(seed), []
    for _ in range(rng.integers(1, 4)):
        prompt = rng.integers(20, size=rng.integers(1, 400))
        for _ in range(3):
            tokens = np.concatenate([prompt, rng.integers(20, size=rng.integers(1, 300))])
            samples.append(Sample.of(tokens, range(len(prompt), len(tokens)), np.zeros(len(tokens) - len(prompt)), 1))
    return pack(samples)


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
    counters.clear()
    with torch.no_grad():
        torch.testing.assert_close(flex(tree, 0.8), tiles(tree, 0.8), atol=1e-3, rtol=0)
    # Two kinds of block and the head; transformers' attention wrapper makes the first block compile twice.
    assert not counters["graph_break"] and 3 <= counters["stats"]["unique_graphs"] <= 4
    assert fault_of_flex(flex.model.model.layers[1].self_attn, (4, 2, 16), torch.float32, torch.device("cpu")) is None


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
