"""The request bodies that the embedded server takes, with vLLM's names and defaults."""

from typing import Annotated, Literal

import msgspec


class CompletionRequest(msgspec.Struct):
    """For /v1/completions."""

    model: str
    prompt: Annotated[list[int], msgspec.Meta(min_length=1)]
    n: Annotated[int, msgspec.Meta(ge=1, le=16384)] = 1
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = 16
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1)] = 0
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    seed: int | None = None
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    # What this server cannot do is refused, never ignored.
    stream: Literal[False] = False
    stop: Annotated[list[str], msgspec.Meta(max_length=0)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0
    presence_penalty: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0
    frequency_penalty: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0


class ReloadRequest(msgspec.Struct):
    """For /collective_rpc."""

    method: Literal["reload_weights"]
    kwargs: dict[Literal["weights_path"], str]


class LabelRequest(msgspec.Struct):
    """For /update_weight_version."""

    new_version: str


class AdapterRequest(msgspec.Struct):
    """For loading and unloading a LoRA adapter."""

    lora_name: str
    lora_path: str = ""
