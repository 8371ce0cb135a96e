"""Writing the weights as a folder that `from_pretrained` and vLLM load."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import AutoTokenizer, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from shared.config import ModelConfig
from shared.modeling.loading import compute_dtype
from shared.runtime.files import publishing
from trainer.world import World


class Exporter:
    """Writes a language model's weights, or its adapter, under the names of the published checkpoint."""

    def __init__(self, model: PreTrainedModel, config: ModelConfig, world: World) -> None:
        self._model, self._config, self._world = model, config, world
        self._dtype = compute_dtype(config, world.device)
        self._tokenizer = AutoTokenizer.from_pretrained(config.name)
        self._architecture = copy.deepcopy(self._model.config)
        self._architecture.dtype = self._dtype

    def gather(self, path: Path) -> Callable[[], None]:
        """Collect the weights on rank 0, and give the function that writes them.

        Where nothing is sharded or cast they are the live tensors, so the write must end before the next update.
        """
        if self._config.lora:
            sharded = {name: each.detach() for name, each in self._model.named_parameters() if each.requires_grad}
            cast = set()
        else:
            sharded = self._model.state_dict()
            cast = {name for name, _ in self._model.named_parameters(remove_duplicate=False)}
        tensors: dict[str, Tensor] = {}
        for name, tensor in sharded.items():
            tensor = tensor.to(self._dtype) if name in cast else tensor
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if self._world.rank == 0:
                tensors[name] = whole.to("cpu", non_blocking=True)
        self._world.wait_for_copies()
        write = self._write_adapter if self._config.lora else self._write
        return lambda: write(tensors, path) if self._world.rank == 0 else None

    def merge(self, adapter: Path) -> None:
        from trainer.text.lora import merge_adapter

        if self._world.rank == 0:
            merge_adapter(self._config, adapter, self._dtype)

    def _write_adapter(self, tensors: dict[str, Tensor], path: Path) -> None:
        named = {f"base_model.model.{name.replace('.default.', '.')}": tensor for name, tensor in tensors.items()}
        settings: Any = self._model.peft_config
        with publishing(path, durable=False) as partial:
            settings["default"].save_pretrained(partial)
            self._tokenizer.save_pretrained(partial)
            save_file(named, partial / "adapter_model.safetensors", metadata={"format": "pt"})

    def _write(self, tensors: dict[str, Tensor], path: Path) -> None:
        # Tensors go under the names of the published checkpoint. A tied head is written too, as a copy: without it,
        # vLLM on a CPU accepts the reload and keeps its old head.
        addresses = set()
        tensors = revert_weight_conversion(self._model, tensors)
        for name, tensor in tensors.items():
            is_shared = tensor.untyped_storage().data_ptr() in addresses
            addresses.add(tensor.untyped_storage().data_ptr())
            tensors[name] = (tensor.clone() if is_shared else tensor).contiguous()
        with publishing(path, durable=False) as partial:
            self._architecture.save_pretrained(partial)
            self._model.generation_config.to_json_file(partial / "generation_config.json")
            self._tokenizer.save_pretrained(partial)
            save_file(tensors, partial / "model.safetensors", metadata={"format": "pt"})
