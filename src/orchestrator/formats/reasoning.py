"""The ways in which model families set their reasoning apart from their answer.

Each gives fields of a response template, which is what transformers' response parser reads a reply by. Its patterns are
those of the `regex` package, in which a dot also matches a newline.
"""

import re
from dataclasses import dataclass
from typing import Any

Field = dict[str, Any]

_CUT_OFF_HEADER = r"<\|(?<!\A..)(?:start|channel|message_model)\|>(?:(?!<\|(?:message|content_\w+)\|>).){0,100}\Z"


@dataclass(frozen=True)
class Tags:
    """Reasoning between two tags, and then the answer."""

    open: str
    close: str
    padding: str = ""  # inside each tag, as the family writes it
    gap: str = ""  # before the answer

    @property
    def sign(self) -> str:
        return self.open

    def reasoning_fields(self, call_opener: str) -> list[Field]:
        """Each is anchored at the start of the reply, which keeps the time linear in its length."""
        opens, closes, before_a_call = re.escape(self.open), re.escape(self.close), f"(?:(?!{call_opener}).)*?"
        closed = {
            # A reply may lack the opening tag, which its prompt then wrote. A tag in a call's argument is text.
            "open_pattern": rf"\A(?=.*?{closes})(?:\s*{opens}|(?={before_a_call}{closes}))",
            # With several blocks, the answer is what follows the last.
            "close_pattern": rf"{closes}(?!(?>{before_a_call}{opens}).*?{closes})",
        }
        never_closed = {"open_pattern": rf"\A\s*{opens}(?!.*?{closes})", "close_pattern": f"(?={call_opener})"}
        return [closed, never_closed]

    def answer_fields(self) -> list[Field]:
        return []

    def closing(self) -> str:
        return self.padding + self.close + self.gap


@dataclass(frozen=True)
class Channels:
    """A reply is several messages, and the header of each says whether it is reasoning or meant for the user."""

    sign: str  # text that only this family's template or vocabulary has
    start: str  # of every message. The prompt writes that of the first.
    reasoning_header: str  # these three are patterns
    answer_header: str
    end: str

    def reasoning_fields(self, call_opener: str) -> list[Field]:
        return [{"open_pattern": self.header(self.reasoning_header), "close_pattern": self.end}]

    def answer_fields(self) -> list[Field]:
        headers = (self.header(self.answer_header), _CUT_OFF_HEADER)
        return [{"open_pattern": each, "close_pattern": self.end} for each in headers]

    def header(self, rest: str) -> str:
        return rf"{re.escape(self.start)}\s?{rest}"


ReasoningSyntax = Tags | Channels

THINK = Tags("<think>", "</think>", "\n", "\n\n")  # any model can be taught these, so they are read beside its own tags
HARMONY = Channels(
    "<|channel|>",
    "<|start|>assistant",
    r"<\|channel\|>analysis<\|message\|>",
    r"<\|channel\|>(?:final|commentary)\s?(?:<\|constrain\|>)?\w*<\|message\|>",
    r"<\|(?:end|call|return)\|>",
)
MUSE = Channels("to=self", "<|start|>assistant", r"to=self<\|message\|>", r"(?:to=user)?<\|message\|>", r"<\|eo[mt]\|>")
INKLING = Channels(
    "<|content_thinking|>", "<|message_model|>", r"<\|content_thinking\|>", r"<\|content_text\|>", r"<\|end_message\|>"
)
SYNTAXES: tuple[ReasoningSyntax, ...] = (
    HARMONY,  # gpt-oss
    MUSE,
    INKLING,
    Tags("<|channel>thought", "<channel|>", "\n"),  # Gemma 4
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<seed:think>", "</seed:think>"),
    Tags("<mm:think>", "</mm:think>"),  # MiniMax
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    THINK,
)


def syntax_shown_by(text: str) -> ReasoningSyntax | None:
    """`text` is a chat template, a vocabulary or a reply."""
    return next((each for each in SYNTAXES if each.sign.removesuffix("thought") in text), None)
