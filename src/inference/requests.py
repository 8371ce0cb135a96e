"""The bodies of the requests that control the embedded server, with vLLM's names."""

from typing import Literal

import msgspec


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
