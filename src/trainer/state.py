"""Saving and loading model and optimizer, in a form that does not depend on the number of ranks."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shared.errors import TandemError
from trainer.learner import Learner
from trainer.state_index import SafeReader


def snapshot(learner: Learner, path: Path) -> Callable[[], None]:
    """Copy the state now, and give the function that writes the copy. Every rank runs both."""
    copy = {name: _to_host(tensor) for name, tensor in _state(learner).items()}

    def write() -> None:
        try:
            writer = dcp.FileSystemWriter(path, per_thread_copy_ahead=0)  # copying ahead would use the GPU
            dcp.save(copy, storage_writer=writer, process_group=learner.world.background)
        except dcp.CheckpointException as error:
            cause: BaseException = next(iter(error.failures.values()))[0]
            while cause.__context__ and not isinstance(cause, OSError):  # torch's own error hides a full disk
                cause = cause.__context__
            raise TandemError(f"cannot write {path}: {cause}") from None
        finally:
            copy.clear()

    return write


def _to_host(tensor: Tensor) -> Tensor:
    """Always a copy: on a CPU the tensor itself would change during the write.

    With non_blocking it would be pinned, in blocks that torch rounds up to powers of two and never gives back.
    """
    return tensor.to("cpu", copy=True)


def load(learner: Learner, path: Path) -> None:
    """In place. Settings such as the learning rate stay those of the config."""
    learner.discard_gradient()
    state = _state(learner)
    dcp.load(state, storage_reader=SafeReader(path), process_group=learner.world.control)
    learner.version = int(state["version"])


def _state(learner: Learner) -> dict[str, Tensor]:
    """The live tensors by name. Tied weights appear once."""
    state = {"version": torch.tensor(learner.version)}
    for name, parameter in learner.parameters.items():
        moments = learner.optimizer.state[parameter]
        if not moments:  # AdamW makes these at its first update
            moments["step"] = torch.zeros((), device=parameter.device)
            moments["exp_avg"], moments["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        state[f"model.{name}"] = parameter.detach()
        state |= {f"optimizer.{name}.{key}": tensor for key, tensor in moments.items()}
    return state
