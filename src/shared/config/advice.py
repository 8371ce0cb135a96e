"""How a message spells a setting that it advises: as a flag, or in a run of `tandem.train` as an argument."""

import os

FROM_PYTHON_VARIABLE = "_TANDEM_FROM_PYTHON"


def setting(key: str, value: str | bool | None = None) -> str:
    """`key` is dotted, and has a value if it lies in a table."""
    if not os.environ.get(FROM_PYTHON_VARIABLE):
        flag = f"--{key.replace('_', '-')}"
        return f"{flag} {value}" if isinstance(value, str) else flag
    table, _, name = key.rpartition(".")
    return f"{table}={ {name: value} }".replace("'", '"') if table else name
