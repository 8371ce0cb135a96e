"""Tandem's own messages go to the terminal and the log; its libraries' messages go to the log alone."""

import logging
import os
import re
import sys
from pathlib import Path

from shared.runtime.redaction import hide


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = hide(record.getMessage()), None
    return True


log = logging.getLogger("tandem")
log.addFilter(_hide_secrets)  # for every handler, a script's own too

# With the characters that reorder text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


RECOVERY = {"is_recovery": True}  # as a record's `extra`, this gets it a mark in the report


def printable(text: str) -> str:
    """Hide secrets and spell out control characters, so that a model's or a user's text cannot drive the terminal."""
    return _CONTROL.sub(
        lambda match: f"\\x{ord(match[0]):02x}" if match[0] <= "\xff" else f"\\u{ord(match[0]):04x}", hide(text)
    )


def encodable(text: str) -> str:
    """With "?" for each lone surrogate, which JSON can hold but UTF-8, a tokenizer and Arrow cannot."""
    return text.encode(errors="replace").decode()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_terminal() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    handler = logging.StreamHandler(sys.stdout)
    handler.setLevel(logging.INFO)
    handler.setFormatter(_Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logging.raiseExceptions = False  # a terminal or pipe that has closed would cost a traceback for each line
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)


def redirect_terminal(*, to_stderr: bool = False) -> None:
    """To whatever sys.stdout is by now, or to stderr for a command whose output is its result."""
    for handler in log.handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr if to_stderr else sys.stdout)


def capture_libraries() -> None:
    """Call after their import, and after `log_to_file`. These would write past the root logger."""
    for name in ("transformers", "diffusers", "datasets", "huggingface_hub"):
        library = logging.getLogger(name)
        if logging.getLogger().handlers:  # otherwise this process's output is its log
            library.handlers, library.propagate = [], True
        library.setLevel(logging.WARNING)


def log_to_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (path.exists() and os.path.samestat(path.stat(), os.fstat(1))):  # a child's output is its log already
        handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        logging.getLogger().addHandler(handler)
        logging.captureWarnings(True)


def tail(path: Path, num_lines: int = 15) -> str:
    return "\n".join(path.read_text(encoding="utf-8", errors="replace").splitlines()[-num_lines:])
