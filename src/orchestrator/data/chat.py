"""From messages to the token ids that the model sees. This is the only place where text is tokenized."""

from dataclasses import dataclass, field
from typing import Any

from transformers import AutoTokenizer

from orchestrator.data.prompts import Messages
from shared.config import ModelConfig
from shared.errors import InputError
from shared.modeling.architecture import load_architecture, stop_token_ids

MARK = "tandemMark7f3a"  # stands for the model's own words, to find where a template puts them
_MAX_CHARACTERS_IN_A_TOKEN = 256


class Tokenizer:
    """The model's tokenizer, with the tokens that end a reply."""

    def __init__(self, model: ModelConfig) -> None:
        load_architecture(model)  # for its checks
        try:
            self.own: Any = AutoTokenizer.from_pretrained(model.name)
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: cannot load the tokenizer of {model.name}: {error}") from None
        self.stop_token_ids = tuple(stop_token_ids(model, self.own))
        self.stop_texts = [str(self.own.decode([token])) for token in self.stop_token_ids]
        self.model = model


@dataclass(frozen=True)
class Chat:
    """One way to lay out a conversation: the model's chat template, or plain paragraphs if it has none."""

    tokenizer: Tokenizer
    use_template: bool = True
    template_args: dict[str, Any] = field(default_factory=dict)

    @property
    def has_template(self) -> bool:
        return self.use_template and bool(self.tokenizer.own.chat_template)

    def render(self, messages: Messages, *, for_reply: bool = True) -> str:
        if not self.has_template:
            return "\n\n".join(message["content"] for message in messages)
        options = self.template_args | {"tokenize": False, "add_generation_prompt": for_reply}
        return str(self.tokenizer.own.apply_chat_template(messages, **options))

    def encode(self, texts: list[str], *, is_start: bool = True) -> list[list[int]]:
        """Text that cannot possibly fit is cut first, and still does not fit."""
        limit = _MAX_CHARACTERS_IN_A_TOKEN * self.tokenizer.model.seq_len
        with_bos = is_start and not self.has_template  # a chat template writes its own
        encoded = self.tokenizer.own(
            [text[:limit] for text in texts], add_special_tokens=with_bos, return_attention_mask=False
        )
        ids: list[list[int]] = encoded["input_ids"]
        return ids

    def between(self, opening: Messages, stand_in: dict[str, Any], answers: Messages) -> str:
        """The text from the end of a reply, its stop token included, through `answers` to the start of the next.

        The reply is never rendered again: a template may drop its reasoning, and its ids may be split unusually.
        `stand_in` is a message of the same kind that holds MARK.
        """

        def after_mark(messages: Messages) -> str:
            return self.render([*opening, stand_in, *messages]).rpartition(MARK)[2]

        blank = after_mark([message | {"content": "."} for message in answers])  # real ones might spell a stop token
        end_of_reply = min((blank.index(stop) for stop in self.tokenizer.stop_texts if stop in blank), default=0)
        return after_mark(answers)[end_of_reply:].encode(errors="replace").decode()
