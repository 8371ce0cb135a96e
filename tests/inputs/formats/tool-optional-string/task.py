import json
from pathlib import Path

from openai import OpenAI

PARAMETERS = {"type": "object", "properties": {"version": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}


def install(version: str | None = None) -> str:
    """Installs a release, or the newest."""
    Path(__file__).with_name("tool.json").write_text(json.dumps(version))
    return "done"


def agent(base_url, api_key, model, prompt):
    tools = [
        {"type": "function", "function": {"name": "install", "description": "Installs.", "parameters": PARAMETERS}}
    ]
    reply = OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(
        model=model, messages=[{"role": "user", "content": prompt}], tools=tools
    )
    for call in reply.choices[0].message.tool_calls or []:
        Path(__file__).with_name("agent.json").write_text(json.dumps(json.loads(call.function.arguments)["version"]))
    return reply.choices[0].message.content or ""
