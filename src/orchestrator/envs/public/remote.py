"""An OpenEnv server as an environment class. Each episode is one session on its WebSocket."""

import asyncio
import json
import re
import urllib.request
from contextlib import suppress
from typing import Any

import aiohttp

BUSY_SECONDS = 0.2


def make_rows(url: str, size: int, seed: int, settings: dict[str, Any], split: str) -> list[dict[str, Any]]:
    if not re.match("https?://", url := url.rstrip("/")):
        raise ValueError("it should name a running server, as openenv:http://127.0.0.1:8000")
    try:
        with urllib.request.urlopen(f"{url}/schema", timeout=30) as reply:
            action = json.load(reply)["action"]
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"no OpenEnv server answers at {url}/schema: {error}") from None
    action["properties"].pop("metadata", None)
    return [{"action": action, "reset": settings | {"seed": seed + index}, "url": url} for index in range(size)]


class OpenEnvSession:
    """Where an action is a single text, the reply is that text. Otherwise the model is asked for JSON."""

    async def reset(self, url: str, action: dict[str, Any], reset: dict[str, Any]) -> str:
        self._http = aiohttp.ClientSession()
        names = action.get("required") or list(action["properties"])
        is_text = len(names) == 1 and action["properties"][names[0]].get("type") == "string"
        self._field = names[0] if is_text else None
        while True:
            self._socket = await self._http.ws_connect(f"{url}/ws", max_msg_size=0)
            if (answer := await self._ask("reset", reset))["data"].get("code") != "CAPACITY_REACHED":
                break
            await self._socket.close()
            await asyncio.sleep(BUSY_SECONDS)
        guide = "" if is_text else f"\n\nReply with an action, as JSON of this schema:\n{json.dumps(action)}"
        return _as_text(_checked(answer)["observation"]) + guide

    async def step(self, final_text: str) -> tuple[str | None, float]:
        try:
            read = json.JSONDecoder().raw_decode
            action = {self._field: final_text} if self._field else read(final_text, final_text.index("{"))[0]
        except ValueError:
            return "That is no action. Reply with a JSON object.", 0.0
        answer = await self._ask("step", action)
        if answer["data"].get("code") == "VALIDATION_ERROR":
            return f"That action is not valid: {json.dumps(answer['data'].get('errors'))}", 0.0
        data = _checked(answer)
        return None if data["done"] else _as_text(data["observation"]), data["reward"] or 0.0

    async def close(self) -> None:
        await self._http.close()

    async def _ask(self, kind: str, data: dict[str, Any]) -> Any:
        with suppress(ConnectionError):  # a server that is full says so and hangs up
            await self._socket.send_json({"type": kind, "data": data})
        return await self._socket.receive_json()


def _checked(answer: dict[str, Any]) -> Any:
    if answer["type"] == "error":
        raise RuntimeError(f"the server reports: {answer['data'].get('message')}")
    return answer["data"]


def _as_text(observation: dict[str, Any]) -> str:
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    values = list(fields.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) and values[0].strip() else json.dumps(fields)
