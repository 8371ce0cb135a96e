"""Writing the weights as a folder that `from_pretrained` and vLLM load."""

import copy
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from shared.config import ModelConfig
from shared.modeling.architecture import load_architecture
from shared.modeling.loading import compute_dtype, load_model
from shared.runtime.files import publishing
from trainer.gather import gather_adapter, gather_model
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
        """Collect the weights on rank 0, and give the function that writes them."""
        model, world = self._model, self._world
        tensors = gather_adapter(model, world) if self._config.lora else gather_model(model, self._dtype, world)
        write = self._write_adapter if self._config.lora else self._write
        return lambda: write(tensors, path) if self._world.rank == 0 else None

    def merge(self, adapter: Path) -> None:
        from trainer.lora import merged

        if self._world.rank == 0:
            base = load_model(self._config.name, load_architecture(self._config), torch.float32)
            with publishing(adapter / "merged") as partial:
                merged(base, adapter).to(self._dtype).save_pretrained(partial)
                self._tokenizer.save_pretrained(partial)

    def _write_adapter(self, tensors: dict[str, Tensor], path: Path) -> None:
        from trainer.lora import write_adapter

        with publishing(path, durable=False) as partial:
            write_adapter(self._model, tensors, partial)
            self._tokenizer.save_pretrained(partial)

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
