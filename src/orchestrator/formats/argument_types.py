"""Some families write each argument as bare text in tags. Then only the tool's schema tells 7 from "7"."""

import json
from typing import Any

Schemas = list[dict[str, Any]]

_AS_PYTHON_WRITES = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_ANY = frozenset(_TYPE_NAMES.values())
_MAX_DEPTH = 8  # a schema may refer to itself


class Untyped(str):
    """An argument's text, with no sign of its type."""


def with_types(name: str, arguments: dict[str, Any], tools: Schemas) -> dict[str, Any]:
    root = next((each["function"].get("parameters") for each in tools if each["function"]["name"] == name), None)
    root = root if isinstance(root, dict) else {}
    schemas = root["properties"] if isinstance(root.get("properties"), dict) else {}
    other = root.get("additionalProperties")
    return {
        key: _value_of(str(value), _types_in(schemas.get(key, other), root)) if isinstance(value, Untyped) else value
        for key, value in arguments.items()
    }


def _value_of(text: str, allowed: frozenset[str]) -> Any:
    """It stays text unless it spells a value of a type that is allowed."""
    try:
        value = json.loads(spelling := _AS_PYTHON_WRITES.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    kind = _TYPE_NAMES[type(value)]
    if kind in ("integer", "number"):
        if "string" in allowed and json.dumps(value) != spelling:  # the version 3.10 is not the number 3.1
            return text
        if "number" in allowed:
            return value
        return int(value) if "integer" in allowed and value == int(value) else text
    return value if kind in allowed and kind != "string" else text


def _types_in(schema: Any, root: dict[str, Any], depth: int = 0) -> frozenset[str]:
    """The types that a JSON schema allows."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return _ANY
    allowed = _ANY
    if declared := schema.get("type"):
        names = frozenset(map(str, declared if isinstance(declared, list) else [declared]))
        allowed = (names & _ANY) or _ANY
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        allowed &= {_TYPE_NAMES[type(each)] for each in values} | (allowed & {"number"} if declared else set())
    if isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
        allowed &= frozenset().union(*(_types_in(each, root, depth + 1) for each in choices))
    parts = list(schema["allOf"]) if isinstance(schema.get("allOf"), list) else []
    for part in parts + ([_target_of(str(schema["$ref"]), root)] if "$ref" in schema else []):
        allowed &= _types_in(part, root, depth + 1)
    return allowed | {"null"} if schema.get("nullable") else allowed


def _target_of(reference: str, root: dict[str, Any]) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target
