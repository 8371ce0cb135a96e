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
    effort: str = ""  # the `reasoning_effort` that turns it on, if the template has it off

    @property
    def sign(self) -> str:
        return self.open

    def reasoning_fields(self, call_opener: str) -> list[Field]:
        opens, closes = re.escape(self.open), re.escape(self.close)
        # A tag in a call's argument is text. The first half of this is only a quick way to fail.
        closes_before_a_call = f"(?=.*?{closes})(?:(?!{call_opener}).)*?{closes}"
        closed = {
            # A reply may lack the opening tag, which its prompt then wrote. The answer follows the last closing one.
            "open_pattern": rf"\A(?:\s*{opens}(?=.*?{closes})|(?={closes_before_a_call}))",
            "close_pattern": f"{closes}(?!{closes_before_a_call})",
        }
        never_closed = {"open_pattern": opens, "close_pattern": f"{closes}|(?={call_opener})"}
        return [closed, never_closed]

    def answer_fields(self) -> list[Field]:
        return [{}]  # with no opening pattern, it takes whatever no other field does

    def closing(self) -> str:
        return self.padding + self.close + self.gap


@dataclass(frozen=True)
class Channels:
    """A reply is several messages, and the header of each says whether it is reasoning or meant for the user."""

    sign: str  # text that only this family's template or vocabulary has
    start: str  # of every message. The prompt writes that of the first.
    # The rest are patterns. A header that is no call's and no answer's begins reasoning.
    any_header: str
    answer_headers: tuple[str, ...]  # a message under a later one of these outranks one under an earlier
    end: str

    def reasoning_fields(self, call_opener: str) -> list[Field]:
        start = re.escape(self.start)  # first, so that the search can skip ahead to it
        others = "|".join([call_opener, *map(self.header, self.answer_headers)])
        return [{"open_pattern": f"{start}(?<=(?!{others}){start})\\s?{self.any_header}", "close_pattern": self.end}]

    def answer_fields(self) -> list[Field]:
        headers = (_CUT_OFF_HEADER, *map(self.header, self.answer_headers))
        unheaded = {"close_pattern": self.end}  # the rest of a message that the prompt began
        return [unheaded, *({"open_pattern": each, "close_pattern": self.end} for each in headers)]

    def header(self, rest: str) -> str:
        return rf"{re.escape(self.start)}\s?{rest}"


ReasoningSyntax = Tags | Channels

THINK = Tags("<think>", "</think>", "\n", "\n\n")  # any model can be taught these, so they are read beside its own tags
_HEADER = r"(?:[^<]|<\|(?:channel|constrain)\|>){0,200}<\|message\|>"
HARMONY = Channels(
    "<|channel|>",
    "<|start|>assistant",
    _HEADER,
    tuple(rf"<\|channel\|>{name}\s?(?:<\|constrain\|>)?\w*<\|message\|>" for name in ("commentary", "final")),
    r"<\|(?:end|call|return)\|>",
)
MUSE = Channels("to=self", "<|start|>assistant", _HEADER, (r"(?:to=user)?<\|message\|>",), r"<\|eo[mt]\|>")
INKLING = Channels(
    "<|content_thinking|>",
    "<|message_model|>",
    r"[\w.-]*<\|content_\w+\|>",
    (r"<\|content_text\|>",),
    r"<\|end_message\|>",
)
SYNTAXES: tuple[ReasoningSyntax, ...] = (
    HARMONY,  # gpt-oss
    MUSE,
    INKLING,
    Tags("<|channel>thought", "<channel|>", "\n"),  # Gemma 4
    Tags("[THINK]", "[/THINK]", effort="high"),  # Mistral
    Tags("<seed:think>", "</seed:think>"),
    Tags("<mm:think>", "</mm:think>"),  # MiniMax
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    THINK,
)


def syntax_shown_by(text: str) -> ReasoningSyntax | None:
    """`text` is a chat template, a vocabulary or a reply."""
    return next((each for each in SYNTAXES if each.sign.removesuffix("thought") in text), None)
