"""Finding out, on a few tokens, whether a model gives its own results over a prefix tree."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shared.modeling.attention import TREE_ATTENTION, TreeAttention, attention_modules, tiles_of
from shared.modeling.recurrence import recurrent_layers, segments_of, use_tree_recurrence


def why_unfit(model: PreTrainedModel, *, keeps_cache: bool = False) -> str | None:
    """What its config already rules out. A KV cache has no room for the state of a recurrent layer."""
    config = model.config.get_text_config()
    known = {"full_attention", "sliding_attention"}
    known |= {"linear_attention"} if recurrent_layers(model) and not keeps_cache else set()
    if kinds := set(getattr(config, "layer_types", None) or []) - known:
        return f"it has layers of the kind {min(kinds)}"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the length of the batch"
    return None


def use_tree_attention(model: PreTrainedModel, *, keeps_cache: bool = False) -> str | None:
    """Switch `model` to tree attention if that gives its own results. If not, leave it be and say why."""
    if reason := why_unfit(model, keeps_cache=keeps_cache):
        return reason
    config = model.config.get_text_config()
    own, window = model.config._attn_implementation, getattr(config, "sliding_window", None)
    use_tree_recurrence(model)
    if window:  # narrowed for the comparison, to see that the model applies it where we do
        config.sliding_window = 3
    try:
        reason = _compare_with_own_logits(model)
    except Exception as error:  # a model can be unfit in any way, and the slower path is always right
        reason = f"{type(error).__name__}: {error}"
    if window:
        config.sliding_window = window
        for module in attention_modules(model):
            module.tree_window = module.tree_window and window
    model.set_attn_implementation(own if reason else TREE_ATTENTION)
    return reason


def probe_tokens(model: PreTrainedModel) -> Tensor:
    vocab_size = model.config.get_text_config().vocab_size
    return torch.randint(vocab_size, (12,), generator=torch.Generator().manual_seed(0)).to(model.device)


@torch.no_grad()
def _compare_with_own_logits(model: PreTrainedModel) -> str | None:
    """Score two sequences that share a prefix, first by themselves and then as one tree."""
    tokens, device = probe_tokens(model), model.device
    paths = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 2, 6, 7, 8]], device=device)
    own = model(input_ids=tokens[paths], use_cache=False).logits.float()

    depths, ends = torch.tensor([0, 1, 2, 3, 4, 5, 3, 4, 5]), torch.tensor([9, 9, 9, 6, 6, 6, 9, 9, 9])
    tree = TreeAttention(tiles_of(depths, ends, device), segments=segments_of(depths, ends, device))
    model.set_attn_implementation(TREE_ATTENTION)

    def packed(tokens: Tensor) -> Tensor:
        logits: Tensor = model(
            input_ids=tokens[None], position_ids=depths[None].to(device), use_cache=False, tree=tree
        ).logits
        return logits[0, paths].float()

    found = packed(tokens[:9])
    if model.dtype == torch.float32:
        is_same = (found - own).norm() < 1e-4 * own.norm()
    else:  # rounding can send a token to another expert, so the sharp check is that one branch ignores the other
        leak = (packed(torch.cat([tokens[:3], tokens[9:], tokens[6:9]])) - found)[1, 3:]
        is_same = ((found - own).norm() < 0.15 * own.norm()) & (leak.norm() < 0.02 * own[1, 3:].norm())
    return None if is_same else "a packed tree changes its logits"
