"""The bodies of requests for completions, with vLLM's names and defaults."""

from typing import Annotated, Literal

import msgspec


class SamplingParams(msgspec.Struct, kw_only=True):
    """How to sample."""

    n: Annotated[int, msgspec.Meta(ge=1, le=16384)] = 1
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = 16
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1)] = 0
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    seed: int | None = None
    stop: list[Annotated[str, msgspec.Meta(min_length=1)]] | None = None
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: Literal[0] | None = None  # of the prompt's own tokens, and of no others
    # What this server cannot do is refused, never ignored.
    min_p: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0
    presence_penalty: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0
    frequency_penalty: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0


class CompletionRequest(SamplingParams):
    """For /v1/completions. Its prompt is token ids, or a list of such prompts."""

    model: str
    prompt: Annotated[list[int | list[int]], msgspec.Meta(min_length=1)]
    cache_salt: str | None = None
    priority: int = 0
    stream: Literal[False] = False


class ImagePart(msgspec.Struct):
    """An image, as a data URL."""

    type: Literal["image_url"]
    url: str


class GenerateRequest(msgspec.Struct):
    """For /inference/v1/generate. Its token ids have one placeholder for each image."""

    model: str
    token_ids: list[int]
    sampling_params: SamplingParams
    content_parts: list[ImagePart] = []
    cache_salt: str | None = None
    priority: int = 0
    stream: Literal[False] = False
