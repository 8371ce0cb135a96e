"""`changes.jsonl`: what `tandem set` has changed and from which step, and what a new start keeps of that.

The settings of a step are those of the config, with every change up to that step made in the file's order. So a run
that goes back to a checkpoint makes the same changes at the same steps again.
"""

import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from orchestrator.checkpoint.resume import Start
from shared.config import Config
from shared.config.live_keys import Value, assign, checked, live_values
from shared.errors import InputError
from shared.runtime.files import write_text
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log


class Change(msgspec.Struct):
    """A line of the file."""

    step: int  # the first that has the new value
    time: float
    key: str
    value: Value
    configured: Value  # what the config said then, to tell whether a resume's config has been edited
    launch: str
    text: str


class LiveChanges:
    """The changes that hold for this start of the run. Nothing is written until `save`."""

    def __init__(self, config: Config, start: Start | None, launch: str) -> None:
        self._path, self._launch, self._configured = RunFolder(config.output_dir).changes, launch, live_values(config)
        self._changes: list[Change] = []
        is_resume = start is not None and not start.is_branch
        step, keeps_later = start.manifest.step if start and is_resume else -1, config.ckpt.resume_step == "latest"
        for change in self._read():
            if change.key in self._configured and (change.step <= step or keeps_later or change.launch == launch):
                self._changes.append(change)
            else:
                log.warning(f"This start leaves out what `tandem set` changed at step {change.step}: {change.text}")
        for key, last in {change.key: change for change in self._changes}.items():
            if (configured := self._configured[key]) != last.configured:
                text = f"{key}: {_shown(last.value)} -> {_shown(configured)}, by the config of a resume"
                log.warning(text)
                self._add(max(step, 0), key, configured, text)
            elif last.value != configured:
                log.warning(
                    f"{key} is {_shown(last.value)} from step {last.step} on, as `tandem set` made it. "
                    f"Its value in the config ({_shown(configured)}) is not used until you edit it."
                )
        if self._changes:
            checked(config, self.newest_values())

    def values_at(self, step: int) -> dict[str, Value]:
        return self._configured | {change.key: change.value for change in self._changes if change.step <= step}

    def newest_values(self) -> dict[str, Value]:
        """With the changes that are still to come."""
        return {change.key: change.value for change in self._changes}

    def applied_to(self, config: Config, step: int) -> Config:
        """A copy."""
        assign(copy := config.model_copy(deep=True), self.values_at(step))
        return copy

    def record(self, step: int, values: Mapping[str, Value]) -> list[str]:
        """Returns a line about each, once they are on the disk."""
        earlier, before = self._changes, self.values_at(step)
        lines = [f"{key}: {_shown(before[key])} -> {_shown(value)}" for key, value in values.items()]
        for (key, value), text in zip(values.items(), lines, strict=True):
            self._add(step, key, value, text)
        try:
            self.save()
        except OSError:
            self._changes = earlier
            raise
        return lines

    def save(self) -> None:
        if self._changes or self._path.exists():
            write_text(self._path, msgspec.json.Encoder().encode_lines(self._changes).decode())

    def _add(self, step: int, key: str, value: Value, text: str) -> None:
        """It replaces any change of this key that a rewind has put in the future."""
        kept = [each for each in self._changes if each.key != key or each.step <= step]
        self._changes = [*kept, Change(step, time.time(), key, value, self._configured[key], self._launch, text)]

    def _read(self) -> list[Change]:
        try:
            with suppress(FileNotFoundError):
                return msgspec.json.Decoder(Change).decode_lines(self._path.read_bytes())
        except msgspec.DecodeError as error:
            raise InputError(f"{self._path} is damaged: {error}. Remove it, to go on with the config alone.") from None
        return []


def _shown(value: Value) -> str:
    return "not set" if value is None else str(value)
