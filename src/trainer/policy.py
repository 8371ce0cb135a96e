"""The model as the trainer runs it: a tree in, its targets' log-probabilities out, sharded with FSDP2."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from shared.config import Config
from shared.modeling.architecture import load_architecture
from shared.modeling.attention import TreeAttention, attention_modules, tiles_of, use_tree_attention
from shared.modeling.loading import attention_shape, compute_dtype, load_model
from shared.runtime.logs import log
from trainer.text.flex import BLOCK, FlexTreeAttention, fault_of_flex
from trainer.text.head import target_logprobs
from trainer.text.packing import Tree, padded
from trainer.world import World


class Policy(nn.Module):
    """FSDP's root unit. It holds embedding, final norm and head, so the head's chunks run inside its forward."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__()
        self.model, self.device = model, device
        reason = use_tree_attention(model)
        self.can_pack, self.uses_flex, self.is_compiled = reason is None, False, False
        self._windows = {module.tree_window for module in attention_modules(model)}
        if reason:
            log.warning(f"This model trains one rollout at a time, which is exact but slower: {reason}")

    def try_flex(self, dtype: torch.dtype) -> None:
        fault = fault_of_flex(attention_modules(self.model)[0], attention_shape(self.model), dtype, self.device)
        self.uses_flex = fault is None
        if fault:
            log.warning(f"Attention runs in SDPA tiles, which is exact but slower, since FlexAttention fails: {fault}")

    def release(self) -> None:
        """Call after a forward with no backward. FSDP would keep the root's weights gathered, past the next update."""
        if isinstance(self, FSDPModule):
            self.reshard()

    def forward(self, tree: Tree, temperature: float) -> tuple[Tensor, Tensor]:
        """Log-probabilities [P] and entropies [P]."""
        tree = padded(tree, BLOCK) if self.uses_flex else tree
        tokens, depths, subtree_end, predictors, targets = (
            torch.from_numpy(array).to(self.device)
            for array in (tree.tokens, tree.depths, tree.subtree_end, tree.predictors, tree.targets)
        )
        if not self.can_pack:
            logits = self.model(input_ids=tokens[None], use_cache=False).logits[0, predictors]
            logprobs = (logits.float() / temperature).log_softmax(-1)
            return logprobs.gather(1, targets[:, None])[:, 0], torch.special.entr(logprobs.detach().exp()).sum(-1)
        attention = (
            FlexTreeAttention(depths, subtree_end, self._windows)
            if self.uses_flex
            else TreeAttention(tiles_of(depths, subtree_end))
        )
        output = self.model.base_model(
            input_ids=tokens[None], position_ids=depths[None], use_cache=False, tree=attention
        )
        head = self.model.get_output_embeddings()
        return target_logprobs(
            output.last_hidden_state[0], head, predictors, targets, temperature, fuse=self.is_compiled
        )


def blocks_of(model: PreTrainedModel) -> list[Any]:
    names = set(model._no_split_modules or ())  # FSDP gives a block a subclass of its own
    return [module for module in model.modules() if any(kind.__name__ in names for kind in type(module).__mro__)]


def _recomputed(forward: Callable[..., Any], *, compiled: bool) -> Callable[..., Any]:
    """transformers' own switch only works in training mode, which also turns dropout on."""

    def inner(*args: Any, **options: Any) -> Any:
        return forward(*args, **options)

    return partial(checkpoint, torch.compile(inner) if compiled else inner, use_reentrant=False)


def build_policy(config: Config, world: World, *, is_frozen: bool = False) -> Policy:
    model = load_model(config.model.name, load_architecture(config.model), torch.float32)
    policy = Policy(model, world.device).requires_grad_(False) if is_frozen else Policy(model, world.device)
    if config.model.lora:
        from trainer.text.lora import add_adapter  # peft takes a second to import

        add_adapter(model, config.model.lora, config.seed)
    blocks = blocks_of(model)
    dtype, is_gpu = compute_dtype(config.model, world.device), world.device.type == "cuda"
    if policy.can_pack and is_gpu and config.trainer.compile is not False:
        policy.try_flex(dtype)
    policy.is_compiled = policy.uses_flex if config.trainer.compile is None else config.trainer.compile
    if policy.is_compiled:
        # Blocks share their graphs: one for each window, with and without a gradient, and for a changing length.
        torch._dynamo.config.recompile_limit = 32
    for block in blocks:
        if config.trainer.activation_checkpointing:  # under FSDP, the compiler would not look inside a checkpoint
            block.forward = _recomputed(block.forward, compiled=policy.is_compiled)
        elif policy.is_compiled:
            block.compile()
    if world.size == 1 and dtype == torch.float32:
        return policy.to(world.device)  # with nothing to shard or cast, FSDP would only copy
    mesh = init_device_mesh(world.device.type, (world.size,))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in reversed(blocks):  # inner before outer
        fully_shard(block, mesh=mesh, mp_policy=precision)
    fully_shard(policy, mesh=mesh, mp_policy=precision)
    return policy
