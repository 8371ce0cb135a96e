"""The model's own config, with `model.overrides` checked against it and applied."""

import copy
import difflib
import functools
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import RopeParameters

from shared.config import ModelConfig
from shared.config.tables import flatten
from shared.errors import InputError


def load_architecture(model: ModelConfig) -> PreTrainedConfig:
    """Also lowers a `model.seq_len` that was not set to the model's positions, so call it before reading that."""
    published = _published(model)
    architecture = _overridden(published, model) if model.overrides else published
    context = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    model.fit_default_seq_len(context)
    if context and model.seq_len > context:
        raise InputError(f"model.seq_len: {model.seq_len} is more than the {context} positions of {model.name}")
    return architecture


def changed_fields(model: ModelConfig) -> dict[str, Any]:
    """The top-level fields that the overrides change, with those that follow from them."""
    before, after = _published(model).to_dict(), load_architecture(model).to_dict()
    return {name: value for name, value in after.items() if value != before.get(name) and not name.startswith("_")}


def has_experts(model: ModelConfig) -> bool:
    fields = load_architecture(model).get_text_config().to_dict()
    return any(fields.get(name) for name in ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"))


def _published(model: ModelConfig) -> PreTrainedConfig:
    if Path(model.name).is_absolute() and not Path(model.name).exists():
        raise InputError(f"model.name: the folder {model.name} does not exist")
    try:
        read = AutoConfig.from_pretrained if Path(model.name).exists() else _from_hub
        published: PreTrainedConfig = copy.deepcopy(read(model.name))
    except (OSError, ValueError, StrictDataclassError) as error:
        raise InputError(f"model.name: cannot load {model.name}: {error}") from None
    return published


@functools.cache  # each call would ask the hub whether the file has changed
def _from_hub(name: str) -> Any:
    return AutoConfig.from_pretrained(name)


def _overridden(published: PreTrainedConfig, model: ModelConfig) -> PreTrainedConfig:
    """Built anew, so that the config's own checks run."""
    kind, fields = type(published), published.to_dict()
    overrides = {published.attribute_map.get(key, key): value for key, value in model.overrides.items()}
    wanted = _overlay(fields, overrides, "model.overrides")
    try:
        if "layer_types" not in overrides and (layers := fields.get("layer_types")):
            is_derived = kind.from_dict(fields | {"layer_types": None}).to_dict().get("layer_types") == layers
            wanted["layer_types"] = None if is_derived else layers[: wanted.get("num_hidden_layers")]
        architecture = kind.from_dict(copy.deepcopy(wanted))
    except Exception as error:
        raise InputError(f"model.overrides: {kind.__name__} refuses them: {error}") from None
    asked, found = flatten({name: wanted[name] for name in overrides}), flatten(architecture.to_dict())
    for key in flatten(overrides):
        if found.get(key) != asked.get(key):
            raise InputError(
                f"model.overrides.{key}: has no effect, since {kind.__name__} makes it {found.get(key)!r}. "
                "Another field must change with it."
            )
    return architecture


def _overlay(fields: dict[str, Any], overrides: dict[str, Any], path: str) -> dict[str, Any]:
    known = {*fields, *(RopeParameters.__annotations__ if "rope_type" in fields else ())}
    result = dict(fields)
    for key, value in overrides.items():
        old = fields.get(key)
        if key not in known:
            nested = [f"{name}.{key}" for name, table in fields.items() if isinstance(table, dict) and key in table]
            nearest = (nested or difflib.get_close_matches(key, map(str, known), n=1, cutoff=0) or ["another"])[0]
            raise InputError(f"{path}.{key}: the model's config has no such field. Did you mean {nearest}?")
        if isinstance(old, dict) and isinstance(value, dict):
            value = _overlay(old, value, f"{path}.{key}")
        elif value == "None":
            value = None
        elif isinstance(old, int | float) and isinstance(value, str | dict):
            raise InputError(f"{path}.{key}: should be like its present value, {old!r}, but it is {value!r}")
        result[key] = value
    return result
