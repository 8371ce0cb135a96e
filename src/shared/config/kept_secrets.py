"""The secrets of a config: getting back those that a run folder has left out, and refusing those that would leak."""

import re
from collections.abc import Mapping
from typing import Any

from shared.config.env import public_source
from shared.config.root import Config
from shared.errors import InputError
from shared.runtime.redaction import HIDDEN, has_key


def with_secrets_restored(tree: dict[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    """Each value that was saved without its secret comes from a variable, which is named after its key."""
    missing: list[str] = []

    def restore(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: restore(each, f"{key}.{name}".lstrip(".")) for name, each in value.items()}
        if isinstance(value, list):
            return [restore(each, f"{key}.{place}") for place, each in enumerate(value)]
        if not isinstance(value, str) or HIDDEN not in value:
            return value
        variable = re.sub(r"[\W_]+", "_", f"TANDEM_{key}_SECRET").upper()
        if not environ.get(variable):
            missing.append(f"{key}: was saved as {value!r}. Put the whole value in the variable {variable}.")
        return environ.get(variable)

    restored: dict[str, Any] = restore(tree, "")
    if missing:
        advice = "A run folder keeps no secrets. Set these variables, or use the config that the run was started with."
        raise InputError("\n".join([*missing, advice]))
    return restored


def check_no_secret_leaks(config: Config) -> None:
    for key, env in config.named_envs:
        if public_source(env.data) and has_key([env.data, env.data_args]):
            raise InputError(
                f"{key}.data: it or data_args holds a secret, which would be saved with every problem. "
                "Give the secret to that server itself, or to a proxy in front of it."
            )
