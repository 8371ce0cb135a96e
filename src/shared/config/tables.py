"""Nested tables of settings, by their dotted keys."""

from typing import Any


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """The dotted keys on which two configs disagree, each with both values."""
    ours, theirs = flatten(ours), flatten(theirs)
    return [(key, ours.get(key), theirs.get(key)) for key in sorted(ours | theirs) if ours.get(key) != theirs.get(key)]


def by_place(value: Any) -> Any:
    """With each list of tables as a table, so that its keys read as flags do: `env.0.data`."""
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        value = {str(place): each for place, each in enumerate(value)}
    return {key: by_place(each) for key, each in value.items()} if isinstance(value, dict) else value
