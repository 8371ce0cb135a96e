"""A model's tokenizer and the tokens that end a reply, the same in every process and environment."""

import copy
from contextlib import suppress
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from shared.config import ModelConfig
from shared.modeling.architecture import load_architecture

_THOUGHT, _REPLY, _NEXT = "tandemThought7f3a", "tandemReply7f3a", "tandemNext7f3a"


def load_tokenizer(name: str, **options: Any) -> Any:
    """Where vLLM is installed, a Mistral model would otherwise get another class, which has no chat template."""
    return AutoTokenizer.from_pretrained(name, mistral_format=False, **options)


def stop_token_ids(model: ModelConfig, tokenizer: Any) -> list[int]:
    """Those that the model declares, and the one with which its chat template ends a turn.

    A base model is often published with the template of its chat model, and without that token among its own.
    """
    declared = declared_stop_ids(model, tokenizer)
    after = _after_a_reply(tokenizer)
    return sorted({*declared, *([] if set(after) & set(declared) else after[:1])})


def with_stop_tokens(generation: GenerationConfig, model: ModelConfig, tokenizer: Any) -> GenerationConfig:
    """For an export, so that it ends its replies elsewhere as it did in the run."""
    own = generation.eos_token_id
    listed = own if isinstance(own, list) else [] if own is None else [own]
    if missing := [token for token in stop_token_ids(model, tokenizer) if token not in listed]:
        generation = copy.deepcopy(generation)
        generation.eos_token_id = [*listed, *missing]
    return generation


def declared_stop_ids(model: ModelConfig, tokenizer: Any) -> list[int]:
    """The tokenizer's, and those in the model's generation config."""
    try:
        generation = GenerationConfig.from_pretrained(model.name)
    except OSError:
        generation = GenerationConfig.from_model_config(load_architecture(model))
    sources = (generation.eos_token_id, tokenizer.eos_token_id, model.overrides.get("eos_token_id"))
    listed = [token for source in sources for token in (source if isinstance(source, list) else [source])]
    return sorted({token for token in listed if isinstance(token, int)})


def usual_stop_id(model: ModelConfig, tokenizer: Any) -> int | None:
    """The one that the model was trained to end with: its template's if it declares that, and otherwise its own."""
    declared = declared_stop_ids(model, tokenizer)
    candidates = [*_after_a_reply(tokenizer), tokenizer.eos_token_id, *declared]
    return next((token for token in candidates if token in declared), None)


def _after_a_reply(tokenizer: Any) -> list[int]:
    """The control tokens between a reply and the user's next words, but for those that occur inside a reply too."""
    thought = dict.fromkeys(("reasoning_content", "thinking"), _THOUGHT)
    dialogue = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY} | thought]
    inside = _between(tokenizer, dialogue, _THOUGHT, _REPLY)
    after = _between(tokenizer, [*dialogue, {"role": "user", "content": _NEXT}], _REPLY, _NEXT)
    return [token for token in after if token not in inside]


def _between(tokenizer: Any, messages: list[dict[str, Any]], first: str, second: str) -> list[int]:
    with suppress(Exception):  # there may be no template, and one may raise anything
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        gap = text[text.index(first) + len(first) : text.index(second)]
        added = {token for token, each in tokenizer.added_tokens_decoder.items() if each.content.strip()}
        ids = tokenizer.encode(gap, add_special_tokens=False)
        return [token for token in ids if token in added and token != tokenizer.unk_token_id]
    return []
