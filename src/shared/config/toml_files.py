"""Reading a config file as it stands, with no check of its keys."""

from pathlib import Path
from typing import Any

import tomli

from shared.errors import InputError
from shared.runtime.layout import RunFolder
from shared.runtime.redaction import redacted


def read_toml(path: Path, hint: str = "") -> dict[str, Any]:
    """`hint` is added to the error if the file cannot be opened."""
    try:
        return tomli.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}{hint}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def read_last_config(run: RunFolder) -> dict[str, Any]:
    """The tables that the run was last started with. A loop of the user's own leaves none."""
    tables: dict[str, Any] = redacted(read_toml(run.config)) if run.config.exists() else {}  # an old one has secrets
    return tables
