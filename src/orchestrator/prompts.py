"""From a row of the data to the token ids that the model sees. This is the only place where text is tokenized."""

import json
from typing import Any

from transformers import AutoTokenizer

from orchestrator.data import Row
from shared.architecture import stop_token_ids
from shared.config import EnvConfig, ModelConfig
from shared.errors import InputError

Messages = list[dict[str, Any]]


class Tokenizer:
    def __init__(self, model: ModelConfig) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(model.name)
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: cannot load the tokenizer of {model.name}: {error}") from None
        self.stop_token_ids = stop_token_ids(model, self._tokenizer)

    def render(self, messages: Messages) -> str:
        if not self._tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert isinstance(text, str)
        return text

    def encode(self, texts: list[str]) -> list[list[int]]:
        # A chat template writes its own BOS, so the tokenizer must not add a second.
        ids: list[list[int]] = self._tokenizer(texts, add_special_tokens=not self._tokenizer.chat_template)["input_ids"]
        return ids


def messages_of(row: Row, env: EnvConfig) -> Messages:
    if env.prompt_column not in row:
        raise ValueError(
            f"has no column {env.prompt_column!r}. Its columns are {list(row)}; "
            "choose among them with prompt_column and answer_column"
        )
    match prompt := row[env.prompt_column]:
        case str() if prompt.strip():
            return [{"role": "user", "content": prompt}]
        case [_, *_] if all(isinstance(message, dict) and {"role", "content"} <= set(message) for message in prompt):
            return list(prompt)
    raise ValueError(
        f"has {json.dumps(prompt)[:80]} in the column {env.prompt_column!r}, where a prompt is text or a list of "
        f"messages with `role` and `content`. Its columns are {list(row)}"
    )
