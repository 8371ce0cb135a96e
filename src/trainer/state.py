"""Saving and loading model and optimizer, in a form that does not depend on the number of ranks."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shared.errors import TandemError
from trainer.learner import Learner


def snapshot(learner: Learner, path: Path) -> Callable[[], None]:
    """Copy the state now, and give the function that writes the copy. Every rank runs both."""
    # Without copy=True a CPU tensor would be the live one, which changes during the write.
    copy = {name: tensor.to("cpu", copy=True, non_blocking=True) for name, tensor in _state(learner).items()}
    learner.world.wait_for_copies()

    def write() -> None:
        try:
            dcp.save(copy, checkpoint_id=path, process_group=learner.world.background)
        except dcp.CheckpointException as error:
            cause: BaseException = next(iter(error.failures.values()))[0]
            while cause.__context__ and not isinstance(cause, OSError):  # torch's own error hides a full disk
                cause = cause.__context__
            raise TandemError(f"cannot write {path}: {cause}") from None
        finally:
            copy.clear()

    return write


def load(learner: Learner, path: Path) -> None:
    """In place. Settings such as the learning rate stay those of the config."""
    learner.discard_gradient()
    state = _state(learner)
    dcp.load(state, checkpoint_id=path, process_group=learner.world.control)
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
