"""Activation checkpointing, `torch.compile` and FSDP2, applied to the blocks of any policy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from shared.config import Config
from shared.modeling.loading import compute_dtype
from trainer.policy import Policy
from trainer.world import World


def parallelize(policy: Policy, config: Config, world: World, *, compile: bool) -> None:
    """In place. Afterwards the policy is on this rank's device."""
    if compile:
        # Blocks share their graphs: one for each window, with and without a gradient, and for a changing length.
        torch._dynamo.config.recompile_limit = 32
    for block in policy.blocks:
        if config.trainer.activation_checkpointing:  # under FSDP, the compiler would not look inside a checkpoint
            block.forward = _recomputed(block.forward, compiled=compile)
        elif compile:
            block.compile()
    dtype = compute_dtype(config.model, world.device)
    if world.size == 1 and dtype == torch.float32:
        policy.to(world.device)  # with nothing to shard or cast, FSDP would only copy
        return
    mesh = init_device_mesh(world.device.type, (world.size,))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*reversed(policy.blocks), policy):  # inner before outer
        fully_shard(module, mesh=mesh, mp_policy=precision)


def _recomputed(forward: Callable[..., Any], *, compiled: bool) -> Callable[..., Any]:
    """transformers' own switch only works in training mode, which also turns dropout on."""

    def inner(*args: Any, **options: Any) -> Any:
        return forward(*args, **options)

    return partial(checkpoint, torch.compile(inner) if compiled else inner, use_reentrant=False)
