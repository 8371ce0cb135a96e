"""LoRA through peft, on any model."""

import re
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from shared.config import LoraConfig
from shared.errors import InputError


def linear_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]


def add_adapter(model: Any, lora: LoraConfig, seed: int, allowed: list[str], default: Any, task: str | None) -> None:
    """In place. Afterwards only the adapter has gradients, and `model.peft_config` describes it.

    `allowed` has the layers that `lora.target_modules` may name, and `default` stands in if that names none.
    """
    for target in lora.target_modules:
        if not any(f".{name}".endswith(f".{target}") for name in allowed):
            names = sorted({re.sub(r".*\.(?=\D)", "", name) for name in allowed})
            raise InputError(f"model.lora.target_modules: {target!r} is none of the blocks' linear layers, {names}")
    settings = peft.LoraConfig(
        task_type=task,
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules=lora.target_modules or default,
    )
    torch.manual_seed(seed)  # every rank must draw the same adapter
    peft.get_peft_model(model, settings)
    model.eval()


def write_adapter(model: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """In peft's layout, which the servers load."""
    model.peft_config["default"].save_pretrained(folder)
    named = {f"base_model.model.{name}": tensor for name, tensor in without_adapter_name(tensors).items()}
    save_file(named, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def without_adapter_name(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.replace(".default.", "."): tensor for name, tensor in tensors.items()}


def merged(base: Any, adapter: Path) -> Any:
    """From the files alone, in host memory, so it needs neither the device nor the other ranks."""
    return peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload()
