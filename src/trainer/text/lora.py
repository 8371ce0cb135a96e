"""LoRA through peft."""

from pathlib import Path

import peft
import torch
from transformers import AutoTokenizer, PreTrainedModel

from shared.config import LoraConfig, ModelConfig
from shared.errors import InputError
from shared.modeling.architecture import load_architecture
from shared.modeling.loading import load_model
from shared.runtime.files import publishing


def add_adapter(model: PreTrainedModel, lora: LoraConfig, seed: int) -> None:
    """In place. Afterwards only the adapter has gradients, and `model.peft_config` describes it."""
    linear = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    inner = [name for name in linear if model.get_submodule(name) is not model.get_output_embeddings()]
    for target in lora.target_modules:
        if not any(f".{name}".endswith(f".{target}") for name in inner):
            names = sorted({name.rpartition(".")[2] for name in inner})
            raise InputError(f"model.lora.target_modules: {target!r} is none of the blocks' linear layers, {names}")
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules=lora.target_modules or "all-linear",
    )
    torch.manual_seed(seed)  # every rank must draw the same adapter
    peft.get_peft_model(model, settings)
    model.eval()


def merge_adapter(config: ModelConfig, adapter: Path, dtype: torch.dtype) -> None:
    """From the files alone, in host memory, so it needs neither the device nor the other ranks."""
    base = load_model(config.name, load_architecture(config), torch.float32)
    merged = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload()
    with publishing(adapter / "merged") as partial:
        merged.to(dtype).save_pretrained(partial)
        AutoTokenizer.from_pretrained(config.name).save_pretrained(partial)
