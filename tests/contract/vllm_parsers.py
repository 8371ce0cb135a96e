"""Runs in the Python of the vLLM that the extra pins: reads replies as JSON, and prints how its parsers read them."""

import json
import os
import sys

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager


def read(folder, parsers, tools, reply):
    tokenizer, options = AutoTokenizer.from_pretrained(folder), {"enable_thinking": True, "thinking": True}
    request = ChatCompletionRequest(model="m", messages=[], tools=tools, chat_template_kwargs=options)
    kind = ParserManager.get_parser(parsers[1], parsers[0], enable_auto_tools=True)
    parser, ids = kind(tokenizer, request.tools, chat_template_kwargs=options), tokenizer.encode(reply)
    reasoning, content, calls = parser.parse(reply, request, enable_auto_tools=True, model_output_token_ids=ids)
    calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls or []]
    return [(reasoning or "").strip(), (content or "").strip(), calls]


def tried(case):
    try:
        return read(**case)
    except Exception as error:
        return repr(error)


print(json.dumps(list(map(tried, json.load(sys.stdin)))))
