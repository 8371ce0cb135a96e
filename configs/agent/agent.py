"""A shop assistant that looks things up with tools. It is an ordinary OpenAI client, and runs against any endpoint:

OPENAI_BASE_URL=... OPENAI_API_KEY=... python agent.py MODEL "How much is the red lamp?"
"""

import json
import sys
import zlib

from openai import OpenAI


def price(item):
    return 10 + zlib.crc32(item.encode()) % 90


def stock(item):
    return 10 + zlib.crc32(item.encode()[::-1]) % 90


TOOLS = {"price": price, "stock": stock}
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
SCHEMAS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in TOOLS]
CALL = {"id": "call00001", "type": "function", "function": {"name": "price", "arguments": '{"item": "grey sofa"}'}}
EXAMPLE = [
    {"role": "user", "content": "How much is the grey sofa?"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": str(price("grey sofa"))},
    {"role": "assistant", "content": f"It is {price('grey sofa')}."},
]


def run(prompt, model, base_url=None, api_key=None):
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [*EXAMPLE, {"role": "user", "content": prompt}]
    for _ in range(3):
        [choice] = client.chat.completions.create(model=model, messages=messages, tools=SCHEMAS).choices
        reply = choice.message
        if not reply.tool_calls:
            break
        messages.append(reply)
        for call in reply.tool_calls:
            try:
                result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            except Exception as error:
                result = f"Error: {error!r}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return "" if choice.finish_reason == "length" else reply.content or ""


if __name__ == "__main__":
    print(run(sys.argv[2], sys.argv[1]))
