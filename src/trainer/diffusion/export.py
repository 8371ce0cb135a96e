"""Writing the weights as a folder that `DiffusionPipeline.from_pretrained` or `load_lora_weights` opens."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file
from torch import Tensor

from shared.config import ModelConfig
from shared.config.model_files import MODEL_INDEX
from shared.modeling.diffusion.families import Process
from shared.modeling.diffusion.loading import folder_of, load_denoiser
from shared.modeling.loading import compute_dtype
from shared.runtime.files import copy_linked, publishing
from trainer.gather import gather_adapter, gather_model
from trainer.lora import merged, without_adapter_name, write_adapter
from trainer.world import World


class PipelineExporter:
    """Writes the denoiser, with links to the frozen components. Weights that are kept get copies of those."""

    def __init__(self, model: Any, process: Process, config: ModelConfig, world: World) -> None:
        self._model, self._config, self._world = model, config, world
        self._spec, self._scheduler = process.spec, process.schedule.scheduler
        self._dtype = compute_dtype(config, world.device)

    def gather(self, path: Path) -> Callable[[], None]:
        """Collect the weights on rank 0, and give the function that writes them."""
        model, world = self._model, self._world
        tensors = gather_adapter(model, world) if self._config.lora else gather_model(model, self._dtype, world)

        def write() -> None:
            if world.rank == 0:
                with publishing(path, durable=False) as partial:
                    (self._write_adapter if self._config.lora else self._write_pipeline)(tensors, partial)

        return write

    def merge(self, adapter: Path) -> None:
        if self._world.rank == 0:
            model = merged(load_denoiser(self._spec, torch.float32), adapter)
            with publishing(adapter / "merged") as partial:
                self._write_pipeline({name: each.to(self._dtype) for name, each in model.state_dict().items()}, partial)
                copy_linked(partial)

    def _write_adapter(self, tensors: dict[str, Tensor], folder: Path) -> None:
        write_adapter(self._model, tensors, folder)
        pipeline_class, name = getattr(diffusers, self._spec.pipeline_class), self._spec.denoiser_name
        if hasattr(pipeline_class, "save_lora_weights"):  # the unconditional pipelines take no adapters
            settings = self._model.peft_config["default"].to_dict()
            parts = {f"{name}_lora_layers": without_adapter_name(tensors), f"{name}_lora_adapter_metadata": settings}
            pipeline_class.save_lora_weights(folder, **parts)

    def _write_pipeline(self, tensors: dict[str, Tensor], folder: Path) -> None:
        """With the scheduler that it was trained under, so that it draws what evaluation drew."""
        denoiser = folder / self._spec.denoiser_name
        denoiser.mkdir(parents=True)
        (denoiser / "config.json").write_text(json.dumps(self._spec.denoiser, indent=2))
        save_file(tensors, denoiser / "diffusion_pytorch_model.safetensors", metadata={"format": "pt"})
        self._scheduler.save_pretrained(folder / "scheduler")
        index = {key: value for key, value in self._spec.index.items() if key not in ("_module", "_name_or_path")}
        index["scheduler"] = ["diffusers", type(self._scheduler).__name__]
        (folder / MODEL_INDEX).write_text(json.dumps(index, indent=2))
        for component in self._frozen_components:
            (folder / component.name).symlink_to(component, target_is_directory=True)

    @cached_property
    def _frozen_components(self) -> list[Path]:
        entries = {name: entry for name, entry in self._spec.index.items() if isinstance(entry, list) and any(entry)}
        names = set(entries) - {self._spec.denoiser_name, "scheduler"}
        published = folder_of(self._spec) if names else Path()
        return [published / name for name in sorted(names) if (published / name).is_dir()]
