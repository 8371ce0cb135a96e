"""The ways in which model families set their reasoning apart from their answer.

Each gives fields of a response template, which is what transformers' response parser reads a reply by. Its patterns are
those of the `regex` package, in which a dot also matches a newline.
"""

import re
from dataclasses import dataclass
from typing import Any

Field = dict[str, Any]

_CUT_OFF_HEADER = r"<\|(?:start|channel|message_model)\|>(?:(?!<\|(?:message|content_\w+)\|>).){0,100}\Z"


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
            "open_pattern": rf"\A(?:\s*{opens}(?=.*?{closes})|(?={before_a_call}{closes}))",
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
    reasoning_header: str
    answer_header: str
    end: str

    def reasoning_fields(self, call_opener: str) -> list[Field]:
        return [{"open_pattern": self.reasoning_header, "close_pattern": self.end}]

    def answer_fields(self) -> list[Field]:
        return [{"open_pattern": f"{self.answer_header}|{_CUT_OFF_HEADER}", "close_pattern": self.end}]


ReasoningSyntax = Tags | Channels

# The first message of a reply has no start of its own, since the prompt wrote that.
HARMONY_START, HARMONY_END = r"(?:<\|start\|>assistant|\A)\s?", r"<\|(?:end|call|return)\|>"
MUSE_START, MUSE_END = HARMONY_START, r"<\|eo[mt]\|>"
INKLING_START, INKLING_END = r"(?:<\|message_model\|>|\A)", r"<\|end_message\|>"

THINK = Tags("<think>", "</think>", "\n", "\n\n")  # any model can be taught these, so they are read for all
HARMONY = Channels(
    "<|channel|>",
    rf"(?:{HARMONY_START})?<\|channel\|>analysis<\|message\|>",
    rf"(?:{HARMONY_START})?<\|channel\|>(?:final|commentary)\s?(?:<\|constrain\|>)?\w*<\|message\|>",
    HARMONY_END,
)
MUSE = Channels("to=self", rf"{MUSE_START}to=self<\|message\|>", rf"{MUSE_START}(?:to=user)?<\|message\|>", MUSE_END)
INKLING = Channels(
    "<|content_thinking|>",
    rf"{INKLING_START}<\|content_thinking\|>",
    rf"{INKLING_START}<\|content_text\|>",
    INKLING_END,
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
