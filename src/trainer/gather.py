"""Collecting a model's weights from the ranks, for an export."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainer.world import World


def gather_adapter(model: nn.Module, world: World) -> dict[str, Tensor]:
    return _on_first_rank({name: each.detach() for name, each in model.named_parameters() if each.requires_grad}, world)


def gather_model(model: nn.Module, dtype: torch.dtype, world: World) -> dict[str, Tensor]:
    """Where nothing is sharded or cast these are the live tensors, so they must be written before the next update."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return _on_first_rank(model.state_dict(), world, dict.fromkeys(parameters, dtype))


def _on_first_rank(
    sharded: dict[str, Tensor], world: World, dtypes: dict[str, torch.dtype] | None = None
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in sharded.items():
        tensor = tensor.to((dtypes or {}).get(name, tensor.dtype))
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if world.rank == 0:
            tensors[name] = whole.to("cpu", non_blocking=True)
    world.wait_for_copies()
    return tensors
