"""Every chat template that TRL ships, through the gateway's session and through supervised data.

The references are the template's own rendering, and the literal replies in `tests/support/families.py`.
`tests/contract/test_other_parsers.py` checks that two other parsers read those replies as these tests expect.
"""

import asyncio
import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from orchestrator.data.demonstrations import Demonstration
from orchestrator.data.prompts import Conversation
from orchestrator.data.tokenizer import Tokenizer
from orchestrator.envs.agents.protocol import Request
from orchestrator.envs.agents.session import Session
from orchestrator.formats import teaching
from orchestrator.formats.chat_format import ChatFormat
from orchestrator.rollouts.generation import Completion, Sampling
from shared.config import ModelConfig
from shared.errors import InputError
from tests.support.families import ANSWER, CALL, TEMPLATES, THOUGHT, TOOLS, family_of, format_of
from tests.support.scripted import save_scripted_model

QUESTION, FOLLOW_UP, RESULT = {"role": "user", "content": "Rain?"}, {"role": "user", "content": "Sure?"}, "No clouds."


def rendered(chat, messages, tools, args, *, for_reply=True):
    """By transformers alone, from messages in the one spelling that this template takes."""
    own, source = chat.tokenizer.own, chat.tokenizer.own.chat_template
    messages = json.loads(json.dumps(messages))
    for message in messages:
        message |= dict.fromkeys(["thinking", "reasoning"] * ("reasoning_content" in message), THOUGHT)
        if "Assistant:" in source or ("[/INST]" in source and "selectattr('type'" in source):
            message["content"] = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", []) if "tool\u2581sep" in source else []:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return own.apply_chat_template(
        messages, tools=tools or None, tokenize=False, add_generation_prompt=for_reply, **args
    )


class Model:
    """Answers, or calls the tool, as its family does."""

    def __init__(self, chat, family, reasons):
        self.own, self.family, self.reasons = chat.tokenizer.own, family, reasons
        self.calls, self.prompt, self.ids, self.has_reasoned = False, [], [], False

    async def generate(self, prompt, sampling):
        text, stop, self.has_reasoned = self.family.reply(
            self.own.decode(prompt), reasons=self.reasons, calls=self.calls
        )
        self.prompt, self.ids = prompt, self.own.encode(text + stop, add_special_tokens=False)
        assert self.ids[-1] in sampling.stop_token_ids
        return [Completion(text, np.int32(self.ids), np.zeros(len(self.ids), np.float32), "stop", None)]


async def converse(chat, family, *, reasons, tools):
    """A call if there are tools, an answer, and an answer to a second question."""
    model, args = Model(chat, family, reasons), {"enable_thinking": reasons, "thinking": reasons}
    session, messages, before, last_words = Session(chat, model, Sampling(1, 1.0, 999, 0), 9), [QUESTION], [], ""
    for model.calls in [True] * bool(tools) + [False, False]:
        conversation = Conversation(list(messages), tools, args, may_continue=False)
        [choice] = (await session.answer(Request(conversation))).choices
        reply = choice.message
        assert reply["content"].strip() == ("" if model.calls else ANSWER)
        assert reply.get("reasoning_content") == (THOUGHT if model.has_reasoned else None)
        assert [call["function"] for call in reply.get("tool_calls", [])] == [CALL] * model.calls

        # Only a template that knows no tools gets them in Tandem's words.
        shown = chat.with_tools_described(conversation)
        expected = rendered(chat, chat.for_template(shown.messages), shown.tools, args)
        prompt = model.own.decode(model.prompt)
        if before and model.prompt[: len(before)] == before:
            # The earlier replies stay as they were sampled, and what follows them is the template's.
            added = model.own.decode(model.prompt[len(before) :])
            head = expected.removesuffix(added)
            assert head != expected, (added, expected)
            assert re.search(rf"{last_words}$", head), (last_words, head)
            assert (THOUGHT in prompt) == (THOUGHT in expected) or not chat.shows_reasoning
        else:
            assert model.prompt == model.own.encode(expected, add_special_tokens=False), (prompt, expected)
            assert not before or THOUGHT in model.own.decode(before), "only dropped reasoning begins a new sequence"
        before = model.prompt + model.ids
        end = re.escape(model.own.decode(model.ids[-1:])).replace("return", "end")  # gpt-oss shows another one later
        last_words = re.escape(model.own.decode(model.ids[:-1]).rstrip()[-8:]) + rf"\s*{end}"
        result = {"role": "tool", "name": "weather", "content": RESULT}
        messages += [reply, result | {"tool_call_id": reply["tool_calls"][0]["id"]} if model.calls else FOLLOW_UP]


def teach(chat, family, *, reasons, tools):
    """Each reply is taught as the family writes it, after the prompt that the template gives it."""
    thought = {"reasoning_content": THOUGHT} if reasons and family.thought else {}
    call = {"type": "function", "id": "call00000", "function": CALL}
    result = {"role": "tool", "name": "weather", "tool_call_id": "call00000", "content": RESULT}
    calling = [{"role": "assistant", "content": "", "tool_calls": [call]} | thought, result] if tools else []
    answer = {"role": "assistant", "content": ANSWER} | thought
    conversation = Conversation([QUESTION, *calling, answer, FOLLOW_UP, answer], tools)
    payload = teaching.payload_of(chat, teaching.in_format(chat, Demonstration.of_conversation(conversation)))
    own, taught = chat.tokenizer.own, []
    for sequence in payload.sequences:
        for places in np.split(sequence.positions, np.flatnonzero(np.diff(sequence.positions) > 1) + 1):
            taught.append((sequence.token_ids[: places[0]].tolist(), sequence.token_ids[places].tolist()))
    assert len(taught) == 2 + bool(tools)
    shown = chat.with_tools_described(Conversation([QUESTION], tools))
    args = {"enable_thinking": True, "thinking": True} if thought else {}
    args |= {"reasoning_effort": "high"} if thought and "[THINK]" in family.thought else {}
    assert own.decode(taught[0][0]) == rendered(chat, shown.messages, shown.tools, args)
    for number, (prompt, ids) in enumerate(taught):
        text, stop, _ = family.reply(own.decode(prompt), reasons=bool(thought), calls=bool(tools) and number == 0)
        assert ids == own.encode(own.decode(ids), add_special_tokens=False), "a control token is spelled out"
        assert own.decode(ids[-1:]) in (stop, family.eos * ("olmo3" in own.name_or_path))
        assert bare(own.decode(ids[:-1])) == bare(text if thought else text.replace(THOUGHT, ""))


def bare(text):
    """Templates differ in white space, in quotation marks, and in whether they write what is empty."""
    empty = r"<think></think>|<\|channel>thought<channel\|>|<\|content_text\|><\|end_message\|><\|message_model\|>"
    return re.sub(empty, "", re.sub(r"\s", "", text).replace("'", '"'))


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_agrees(tmp_path, template):
    chat, family = format_of(tmp_path / template, template), family_of(template)
    for tools, reasons in product([[], TOOLS], [True, False]):
        asyncio.run(converse(chat, family, reasons=reasons, tools=tools))
        teach(chat, family, reasons=reasons, tools=tools)


def test_a_template_that_lists_tools_and_shows_no_way_to_call_them_is_refused_by_name(tmp_path):
    source = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    save_scripted_model(tmp_path / "odd", source)
    with pytest.raises(InputError, match="odd lists tools, but does not show how to call one"):
        ChatFormat(Tokenizer(ModelConfig(name=str(tmp_path / "odd")))).require_readable_calls()


def test_the_manual_has_the_count():
    assert f"All {len(TEMPLATES)} agree" in (Path(__file__).parents[3] / "docs/formats.md").read_text()
