"""The model's own config, with `model.overrides` checked against it and applied."""

import difflib
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from shared.config import ModelConfig
from shared.errors import InputError


def load_architecture(model: ModelConfig) -> PreTrainedConfig:
    try:
        base: PreTrainedConfig = AutoConfig.from_pretrained(model.name)
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: cannot load {model.name}: {error}") from None
    architecture = base
    if model.overrides:
        # Building anew runs the config's own checks, and derives again what follows from the changed fields.
        written, _ = PreTrainedConfig.get_config_dict(model.name)
        try:
            architecture = type(base).from_dict(written | resolve_overrides(base, model.overrides))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"model.overrides: {type(base).__name__} refuses them: {error}") from None
    context = getattr(architecture.get_text_config(), "max_position_embeddings", None) or model.seq_len
    if model.seq_len > context:
        raise InputError(f"model.seq_len: {model.seq_len} is more than the {context} positions of {model.name}")
    return architecture


def resolve_overrides(base: PreTrainedConfig, overrides: dict[str, Any]) -> dict[str, Any]:
    """The top-level fields that change, each with its whole new value."""
    fields = base.to_dict()
    known = sorted({*fields, *base.attribute_map})
    resolved = {}
    for key, value in overrides.items():
        if key not in known:
            nested = [f"{name}.{key}" for name, table in fields.items() if isinstance(table, dict) and key in table]
            nearest = (nested or difflib.get_close_matches(key, known, n=1, cutoff=0))[0]
            raise InputError(f"model.overrides.{key}: {type(base).__name__} has no such field. Did you mean {nearest}?")
        name = base.attribute_map.get(key, key)
        resolved[name] = _overlay(fields.get(name), value)
    return resolved


def _overlay(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _overlay(old.get(key), value) for key, value in new.items()}
    return None if new == "None" else new


def stop_token_ids(model: ModelConfig, tokenizer: Any) -> list[int]:
    """Every id that ends a reply: the tokenizer's, and those in the model's generation config."""
    try:
        generation = GenerationConfig.from_pretrained(model.name)
    except OSError:
        generation = GenerationConfig.from_model_config(load_architecture(model))
    listed = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    return sorted({token for token in (*listed, tokenizer.eos_token_id) if token is not None})
