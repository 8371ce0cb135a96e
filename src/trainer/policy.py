"""The model as the trainer runs it: a tree in, its targets' log-probabilities out, sharded with FSDP2."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from shared.architecture import load_architecture
from shared.attention import TILE_SIZE, Tile, TreeAttention, use_tree_attention
from shared.config import Config
from shared.logs import log
from shared.models import compute_dtype, load_model
from trainer.head import target_logprobs
from trainer.packing import Tree
from trainer.world import World


class Policy(nn.Module):
    """FSDP's root unit. It holds embedding, final norm and head, so the head's chunks run inside its forward."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__()
        self.model, self.device = model, device
        reason = use_tree_attention(model)
        self.can_pack = reason is None
        if reason:
            log.warning(f"This model trains one rollout at a time, which is exact but slower: {reason}")

    def release(self) -> None:
        """Call after a forward with no backward. FSDP would keep the root's weights gathered, past the next update."""
        if isinstance(self, FSDPModule):
            self.reshard()

    def forward(self, tree: Tree, temperature: float) -> tuple[Tensor, Tensor]:
        """Log-probabilities [P] and entropies [P]."""
        tokens, depths, subtree_end, predictors, targets = (
            torch.from_numpy(array).to(self.device)
            for array in (tree.tokens, tree.depths, tree.subtree_end, tree.predictors, tree.targets)
        )
        if not self.can_pack:
            logits = self.model(input_ids=tokens[None], use_cache=False).logits[0, predictors]
            logprobs = (logits.float() / temperature).log_softmax(-1)
            return logprobs.gather(1, targets[:, None])[:, 0], torch.special.entr(logprobs.detach().exp()).sum(-1)
        attention = TreeAttention(_tiles(depths, subtree_end))
        output = self.model.base_model(
            input_ids=tokens[None], position_ids=depths[None], use_cache=False, tree=attention
        )
        head = self.model.get_output_embeddings()
        return target_logprobs(output.last_hidden_state[0], head, predictors, targets, temperature)


def _tiles(depths: Tensor, subtree_end: Tensor) -> list[Tile]:
    nodes = torch.arange(len(depths), device=depths.device)
    tiles = []
    for queries in nodes.split(TILE_SIZE):
        keys = nodes[(nodes <= queries[-1]) & (subtree_end > queries[0])]
        is_ancestor = (keys <= queries[:, None]) & (queries[:, None] < subtree_end[keys])
        tiles.append(Tile(keys, is_ancestor, depths[queries], depths[keys]))
    return tiles


def blocks_of(model: PreTrainedModel) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def build_policy(config: Config, world: World, *, is_frozen: bool = False) -> Policy:
    model = load_model(config.model.name, load_architecture(config.model), torch.float32)
    policy = Policy(model, world.device).requires_grad_(False) if is_frozen else Policy(model, world.device)
    if config.model.lora:
        from trainer.lora import add_adapter  # peft takes a second to import

        add_adapter(model, config.model.lora, config.seed)
    blocks = blocks_of(model)
    if config.trainer.activation_checkpointing:
        for block in blocks:  # transformers' own switch only works in training mode, which also turns dropout on
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    dtype = compute_dtype(config.model, world.device)
    if world.size == 1 and dtype == torch.float32:
        return policy.to(world.device)  # with nothing to shard or cast, FSDP would only copy
    mesh = init_device_mesh(world.device.type, (world.size,))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in reversed(blocks):  # inner before outer
        fully_shard(block, mesh=mesh, mp_policy=precision)
    fully_shard(policy, mesh=mesh, mp_policy=precision)
    return policy
