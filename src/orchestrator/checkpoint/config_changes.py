"""Writing a start's config to the run folder without losing the one before, and saying how they differ."""

import json
from typing import Any

import tomli_w

from orchestrator.checkpoint.resume import Start
from shared.config import Config
from shared.config.cli import to_toml
from shared.config.tables import by_place, differences, flatten
from shared.config.toml_files import read_last_config
from shared.runtime.files import write_text
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log

_OF_ONE_START = ("output_dir", "ckpt.resume_step", "ckpt.start_from", "buffer.from_scratch")
_PRIVATE = (".urls", ".vllm_args")  # no checkpoint has them, and they may hold a secret
_MAX_SHOWN = 120  # characters of a value


def write_config(config: Config, run: RunFolder, attempt: int) -> None:
    """A different one that was there is kept, under the number of the last start that used it."""
    text = to_toml(config.resuming(None))  # read back, the resume keys would rewind the run again
    if (before := read_last_config(run)) and run.config.read_text(encoding="utf-8") != text:
        write_text(kept := run.earlier_config(attempt - 1), tomli_w.dumps(before))
        log.info(f"The config of the last start is now {kept}")
    write_text(run.config, text)


def log_changed_settings(config: Config, start: Start) -> None:
    """A flag that is left out on a resume falls back to its default, so every difference is shown."""
    saved, now = _by_key(start.manifest.config), _by_key(config.without_secrets())
    not_default = _by_key(config.model_dump(mode="json", exclude_defaults=True))
    unused = ("trainer.loss.",) if config.algorithm_kind.rollouts_in_a_row else ()  # such an algorithm names its loss
    lines = [
        f"{key}: {_shown(before)} -> {_shown(after)}"
        for key, before, after in differences(saved, now)
        if key not in _OF_ONE_START and not key.endswith(_PRIVATE) and not key.startswith(unused)
        if key in saved or key in not_default  # otherwise the setting is newer than the checkpoint
    ]
    if saved and lines:
        log.warning("\n  ".join([f"These settings have changed since {start.path} was saved:", *lines]))


def _by_key(tables: dict[str, Any]) -> dict[str, Any]:
    return flatten(by_place(tables))


def _shown(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."
