"""Chat messages and tool schemas in every common spelling, as the one form that chat templates take.

That form is OpenAI's, with text as `content`, no null fields, and a tool call's arguments as an object.
"""

import json
import re
from typing import Any

from orchestrator.data.columns import BadRow, shown, unquoted

Message = dict[str, Any]
Messages = list[Message]
Prompt = str | Messages

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}
_TOOL_TYPES = ("function", "web_search", "file_search", "code_interpreter", "computer_use", "mcp")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def as_messages(prompt: Any) -> Messages:
    """Text is the user's message. Raises BadRow for what is neither text nor messages."""
    if isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list) and prompt):
        raise BadRow(f"has {shown(prompt)}, where a prompt is text or a list of messages")
    items = [each for each in map(unquoted, prompt) if not (isinstance(each, dict) and each.get("type") == "reasoning")]
    return [_message(each) for each in items or prompt]  # the Responses API logs its reasoning, encrypted or in short


def is_prompt(value: object) -> bool:
    try:
        return bool(as_messages(value))
    except BadRow:
        return False


def as_tool_schemas(value: Any) -> list[dict[str, Any]]:
    """Nothing for a value that describes no functions, such as a list of names in a column that is called `tools`."""
    listed = unquoted(value)
    tools = [unquoted(each) for each in listed] if isinstance(listed, list) else [listed]
    if not any(map(_is_meant_as_a_tool, tools)):
        return []
    schemas = []
    for tool in tools:
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(f'has a tool that is no function with a name: {shown(tool)}. tools_column = "" ignores them')
        own = {key: unquoted(each) if key == "parameters" else each for key, each in function.items() if key != "type"}
        schemas.append({"type": "function", "function": own})
    return schemas


def _is_meant_as_a_tool(value: Any) -> bool:
    if isinstance(value, str):  # JSON that did not parse
        return re.match(r"""\s*[\[{].*["'](function|parameters)["']""", value, re.DOTALL) is not None
    if not isinstance(value, dict):
        return False
    return bool({"function", "parameters", "input_schema"} & set(value)) or str(value.get("type")).startswith(
        _TOOL_TYPES
    )


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise BadRow(f"has {shown(given)}, where a message is an object with `role` and `content`")
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        message = _with_role(message)
    role = message["role"]
    if role == "function_call":  # ShareGPT, with the calls as its text
        calls = unquoted(message.pop("content", None))
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if "function_call" in message:  # OpenAI's older spelling
        message["tool_calls"] = [message.pop("function_call")]
    calls = unquoted(message.pop("tool_calls", []))
    content = message.get("content", message.get("refusal", "" if calls else None))
    if not isinstance(role, str) or content is None or not isinstance(calls, list):
        raise BadRow(f"has {shown(given)}, where a message has a `role`, and `content` or a list of `tool_calls`")
    message |= {"role": _ROLES.get(role.casefold(), role), "content": _text(content, role)}
    return message | ({"tool_calls": [_tool_call(unquoted(call)) for call in calls]} if calls else {})


def _with_role(message: Message) -> Message:
    match message:
        case {"from": role, **rest}:  # ShareGPT
            return {"role": role, **{"content" if key == "value" else key: each for key, each in rest.items()}}
        case {"type": "function_call", "name": name, "arguments": arguments}:  # these two are the Responses API's
            call = {"id": message.get("call_id"), "name": name, "arguments": arguments}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "output": output}:
            return {"role": "tool", "tool_call_id": message.get("call_id", ""), "content": output}
    return message | {"role": None}


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if _ROLES.get(role.casefold()) == "tool" and not all(isinstance(part, dict) and "type" in part for part in parts):
        return json.dumps(content, ensure_ascii=False)  # a result that was logged as it was returned
    texts = []
    for part in ({"text": each} if isinstance(each, str) else each for each in parts):
        is_text = isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS
        if not (is_text and isinstance(text := part.get("refusal") or part.get("text"), str)):
            raise BadRow(f"has {shown(part)} in a message, where the model takes only text")
        texts.append(text)
    return "".join(texts)


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow(f"has {shown(call)}, where a tool call has a `name` and `arguments`")
    own = {"name": function["name"], "arguments": unquoted(function.get("arguments") or {})}
    return {"type": "function", "function": own} | ({"id": call["id"]} if call.get("id") else {})


def after_reasoning(reply: str) -> str:
    return reply.rpartition("</think>")[2].strip()


def with_guide(messages: Messages, guide: str) -> Messages:
    """The guide goes at the end of the system message, which is made if there is none."""
    own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, guide])}, *messages[len(own) :]]


def arguments_of(call: dict[str, Any]) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def with_arguments_as_text(message: Message) -> Message:
    calls = message.get("tool_calls", [])
    calls = [call | {"function": call["function"] | {"arguments": arguments_of(call)}} for call in calls]
    return message | ({"tool_calls": calls} if calls else {})
