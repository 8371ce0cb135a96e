import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared.modeling.recurrence import segments_of
from shared.rpc.samples import Sample
from tests.support.threads import single_world
from tests.trainer.test_gradients import make_learner
from trainer.text.packing import pack


@given(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=9), min_size=1, max_size=8), st.integers(0, 3))
def test_each_node_is_computed_once_after_exactly_its_own_prefix(sequences, padding):
    samples = [Sample.of(each, [len(each) - 1], [0], 1) for each in sorted(sequences)]
    tree = pack(samples)
    size = tree.size + padding
    segments = segments_of(torch.tensor(tree.depths), torch.tensor(tree.subtree_end), torch.device("cpu"), size)
    states, outputs = [], []  # a state here is the nodes that it has seen
    for wave in segments.waves:
        before = [states[place] if place >= 0 else [] for place in wave.above]
        for state, row in zip(before, wave.nodes.tolist(), strict=True):
            for node in row:
                outputs.append(state := state + [node] * (node < size))
            states.append(state)
    for node in range(tree.size):
        ancestors = [each for each in range(node + 1) if node < tree.subtree_end[each]]
        assert outputs[segments.places[node]] == ancestors and segments.parents[node] == [size, *ancestors][-2]
    assert sum(int((wave.nodes < size).sum()) for wave in segments.waves) == tree.size


@pytest.mark.parametrize("kind", ["hybrid", "hybrid moe"])
def test_a_hybrid_computes_a_groups_prompt_once(model_of, kind):
    rng, learner, rows = np.random.default_rng(0), make_learner(single_world(), model_of(kind)), []
    prompt = rng.integers(20, size=200)
    group = [Sample.of([*prompt, *rng.integers(20, size=32)], range(200, 232), [-3] * 32, 1) for _ in range(8)]
    layer = learner.policy.model.model.layers[0].linear_attn.in_proj_qkv
    layer.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    learner.forward_backward(group, 1.0)
    assert learner.optim_step(0)["tokens/computed"] == sum(rows) < 0.3 * 8 * 232
