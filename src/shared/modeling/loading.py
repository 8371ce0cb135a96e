"""Loading a transformers model, the same way for the trainer and the embedded server."""

import copy
import os
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from shared.config import ModelConfig
from shared.errors import InputError
from shared.modeling.reward_input import LAYOUT_FIELD
from shared.modeling.vision.layout import FAMILIES
from shared.runtime.cores import CoreShare
from shared.runtime.placement import DRIVER_ADVICE, visible_gpus

TOWER_MODULES = ("visual", "vision_model", "connector")


def choose_device(index: int = 0) -> torch.device:
    """A GPU, if the launcher counts on one."""
    if torch.cuda.is_available():
        return torch.device("cuda", index)
    if visible_gpus():
        raise InputError(f"nvidia-smi lists a GPU, but torch {torch.__version__} cannot use it. {DRIVER_ADVICE}")
    return torch.device("cpu")


def compute_dtype(model: ModelConfig, device: torch.device) -> torch.dtype:
    capability = float("{}.{}".format(*torch.cuda.get_device_capability(device))) if device.type == "cuda" else None
    return torch.float32 if model.dtype_on(capability) == "float32" else torch.bfloat16


def empty_model(architecture: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """On the meta device, where it takes no memory."""
    with torch.device("meta"):
        return _language_part(_loader_of(architecture).from_config(copy.deepcopy(architecture), dtype=dtype))


def _loader_of(architecture: PreTrainedConfig) -> Any:
    if type(architecture) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if architecture.model_type in FAMILIES:
        return AutoModelForImageTextToText
    raise InputError(f"model.name: transformers has no causal language model of the type {architecture.model_type}")


def _language_part(model: PreTrainedModel) -> PreTrainedModel:
    """`vision/encoder.py` loads the tower by itself."""
    for name in TOWER_MODULES if model.config.model_type in FAMILIES else ():
        if hasattr(model.base_model, name):
            delattr(model.base_model, name)
    model.eval()
    return model


def blocks_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Its repeated layers. Some models, such as Mamba, name a part of a layer too, which is left out."""
    named = [each for each in model.modules() if type(each).__name__ in (model._no_split_modules or ())]
    parts = {part for each in named for part in each.modules() if part is not each}
    return [each for each in named if each not in parts]


def load_model(
    path: str, architecture: PreTrainedConfig, dtype: torch.dtype, *, needs_head: bool = True
) -> PreTrainedModel:
    """On the CPU and without dropout, which would set trainer and sampler apart. No needed weight is left random."""
    if needs_head and hasattr(architecture, LAYOUT_FIELD):  # with tied embeddings, no weight would be missing
        raise InputError(f"{path} is a reward model, which writes no text. Give it to the reward `classifier`.")
    # SDPA silently leaves out the soft cap on attention scores.
    soft_capped = getattr(architecture.get_text_config(), "attn_logit_softcapping", None)
    model, report = _loader_of(architecture).from_pretrained(
        path,
        config=copy.deepcopy(architecture),
        dtype=dtype,
        attn_implementation="eager" if soft_capped else None,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    head = None if needs_head else model.get_output_embeddings()
    missing = [key for key in report["missing_keys"] if model.get_submodule(key.rpartition(".")[0]) is not head]
    if unfit := sorted([*missing, *(entry[0] for entry in report["mismatched_keys"])]):
        raise InputError(
            f"{path} has no weights of the right shape for {unfit[0]} ({len(unfit)} tensors in all). "
            "Check model.name and model.overrides."
        )
    return _language_part(model)


def attention_shapes(model: PreTrainedModel) -> list[tuple[int, int, int]]:
    """For each layer: the number of query heads, the number of key heads, and a head's size."""

    def shape(config: Any) -> tuple[int, int, int]:
        num_heads = getattr(config, "num_attention_heads", 1)
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
        return num_heads, getattr(config, "num_key_value_heads", None) or num_heads, head_dim

    text: Any = model.config.get_text_config()
    return [shape(text.per_layer_config[layer]) for layer in range(text.num_hidden_layers)]


def use_deterministic_kernels() -> None:
    """Call before the first product on a GPU. An operation that has no such kernel then raises."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def borrow_idle_cores(cores: CoreShare | None) -> None:
    """Call often, on the thread that computes."""
    if cores and not cores.is_fixed and (threads := cores.with_idle_cores()) != torch.get_num_threads():
        torch.set_num_threads(threads)
