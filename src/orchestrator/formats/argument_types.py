"""Some families write each argument as bare text in tags. Then only the tool's schema tells 7 from "7"."""

import ast
import json
import re
from typing import Any

Schemas = list[dict[str, Any]]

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
_AS_PYTHON_SAYS = {kind.__name__: name for kind, name in _TYPE_NAMES.items()} | {"tuple": "array"}
_MAX_DEPTH = 8  # a schema may refer to itself


class Untyped(str):
    """An argument's text, with no sign of its type."""


def with_types(name: str, arguments: dict[str, Any], tools: Schemas) -> dict[str, Any]:
    root = next((each["function"].get("parameters") for each in tools if each["function"]["name"] == name), None)
    root = root if isinstance(root, dict) else {}
    schemas = root["properties"] if isinstance(root.get("properties"), dict) else {}
    other = root.get("additionalProperties")
    return {
        key: _value_of(str(value), schemas.get(key, other), root) if isinstance(value, Untyped) else value
        for key, value in arguments.items()
    }


def _spelled_by(text: str) -> Any:
    """As JSON, or as Python writes it. Raises ValueError if it spells no value that JSON has."""
    if (word := text.strip()) in ("null", "None"):
        return None
    if word.casefold() in ("true", "false"):
        return word.casefold() == "true"
    try:
        value = json.loads(text)
    except ValueError:
        try:
            value = ast.literal_eval(text.strip()) if word.startswith(("[", "{")) else text
            json.dumps(value)
        except (SyntaxError, TypeError, MemoryError):
            raise ValueError(text) from None
    return json.loads(json.dumps(value, allow_nan=False))


def _value_of(text: str, schema: Any, root: dict[str, Any]) -> Any:
    """It stays text unless it spells a value of a type that is allowed."""
    allowed = _types_in(schema, root)
    if "string" in allowed and _is_listed(text, schema, root):
        return text
    try:
        value = _spelled_by(text)
    except ValueError:
        return text
    kind = _TYPE_NAMES[type(value)]
    if kind in ("integer", "number"):
        if "string" in allowed and json.dumps(value) != text:  # the version 3.10 is not the number 3.1
            return text
        if "number" in allowed:
            return value
        return int(value) if "integer" in allowed and value == int(value) else text
    return value if kind in allowed and kind != "string" else text


def _is_listed(text: str, schema: Any, root: dict[str, Any], depth: int = 0) -> bool:
    """Whether the schema names this very text as one of its choices."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return False
    parts = [each for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for each in schema[key]]
    parts += [_target_of(str(schema["$ref"]), root)] if "$ref" in schema else []
    is_own = isinstance(schema.get("enum"), list) and text in schema["enum"]
    return is_own or any(_is_listed(text, each, root, depth + 1) for each in parts)


def _types_in(schema: Any, root: dict[str, Any], depth: int = 0) -> frozenset[str]:
    """The types that a JSON schema allows."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return _ANY
    allowed = _ANY
    if declared := schema.get("type"):
        names = frozenset(map(_type_named, declared if isinstance(declared, list) else [declared]))
        allowed = (names & _ANY) or _ANY
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        allowed &= {_TYPE_NAMES[type(each)] for each in values} | (allowed & {"number"} if declared else set())
    if isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
        allowed &= frozenset().union(*(_types_in(each, root, depth + 1) for each in choices))
    parts = list(schema["allOf"]) if isinstance(schema.get("allOf"), list) else []
    for part in parts + ([_target_of(str(schema["$ref"]), root)] if "$ref" in schema else []):
        allowed &= _types_in(part, root, depth + 1)
    return allowed | {"null"} if schema.get("nullable") else allowed


def _type_named(declared: Any) -> str:
    """Data sets often have `str, optional`, `List[int]` or `STRING` in place of JSON Schema's own names."""
    word = "".join(re.findall(r"[a-z]+", str(declared).casefold().removeprefix("optional["))[:1])
    return _AS_PYTHON_SAYS.get(word, word)


def _target_of(reference: str, root: dict[str, Any]) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target
