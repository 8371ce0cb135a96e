"""Python objects in a config, as files that a run's processes can read.

Each file is named after its content. A resume with the same data and functions therefore has the same config, even in
a new interpreter, and a changed function is noticed as a changed reward file is.
"""

import io
import json
import pickle
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import datasets
from datasets.fingerprint import Hasher

from shared.errors import InputError
from shared.runtime.files import publishing, write_text
from shared.runtime.layout import origin_note
from shared.runtime.redaction import has_known_key, remember

_LOADER = """\
import pathlib, pickle, sys

_paths, _pickled = pickle.loads(pathlib.Path(__file__).with_suffix(".pickle").read_bytes())
sys.path += [path for path in _paths if path not in sys.path]  # for the modules that it uses
globals()[{name!r}] = pickle.loads(_pickled)
"""


def as_files(value: Any, folder: Path, key: str = "") -> Any:
    """A copy of these settings, with a path in place of each function, class and dataset. `key` is their place."""
    if key.endswith(".data") and not isinstance(value, str | Path):
        path = _store_data(value, folder, key)
        write_text(origin_note(path), str(Path.cwd()))
        return str(path)
    if callable(value):
        return _store_code(value, folder, key)
    if isinstance(value, Mapping):
        return {name: as_files(each, folder, f"{key}.{name}".lstrip(".")) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_files(each, folder, f"{key}.{place}") for place, each in enumerate(value)]
    return str(value) if isinstance(value, Path) else value


def _store_data(data: Any, folder: Path, key: str) -> Path:
    if isinstance(data, datasets.Dataset):
        if data.format["type"] == "custom":
            raise InputError(f"{key}: a Dataset's set_transform would be lost. Use `map` in its place.")
        if not (path := folder / f"data_{data._fingerprint}").exists():
            with publishing(path) as partial:
                data.with_format(None).save_to_disk(partial)
        return path
    if not isinstance(data, Sequence):
        hint = " Choose one of its splits." if isinstance(data, datasets.DatasetDict) else ""
        raise InputError(f"{key}: should be a list, a Dataset or a path, but it is a {type(data).__name__}.{hint}")
    lines = []
    for number, row in enumerate(data):
        try:
            lines.append(json.dumps(dict(row) if isinstance(row, Mapping) else {"prompt": row}, default=_plain) + "\n")
        except (TypeError, ValueError) as error:
            raise InputError(f"{key}: item {number}: {error}. Images and other objects need a Dataset.") from None
    write_text(path := folder / f"data_{Hasher.hash(lines)}.jsonl", "".join(lines))
    return path


def _plain(value: Any) -> Any:
    """The numbers and arrays of numpy and torch, for JSON."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")
    return value.tolist()


class _WatchfulPickler(cloudpickle.Pickler):  # type: ignore[misc]
    has_met_a_key = False

    def persistent_id(self, value: Any) -> None:
        """pickle shows this every object that it stores."""
        self.has_met_a_key |= isinstance(value, str) and has_known_key(value)


def _store_code(code: Any, folder: Path, key: str) -> str:
    """By value, so that it may come from a notebook's cell, and use that notebook's variables."""
    name = getattr(getattr(code, "func", code), "__name__", type(code).__name__).strip("<>")
    remember({})  # a notebook may have set variables since the import
    pickler = _WatchfulPickler(pickled := io.BytesIO())
    try:
        pickler.dump(code)
        digest = Hasher.hash((code, getattr(code, "__code__", None)))
    except Exception as error:  # an object may raise anything when it is pickled
        raise InputError(
            f"{key}: {name} cannot be sent to a worker process: {error}. Open files and clients inside the function, "
            'or put it in a file, as "rewards.py:name".'
        ) from None
    if pickler.has_met_a_key:
        raise InputError(
            f"{key}: {name} holds a secret key, which would be saved with it in the run folder. Read the key from "
            "os.environ inside the function, or give it in the reward's `args`."
        )
    path = folder / f"{name}_{digest}.py"
    with publishing(path.with_suffix(".pickle")) as partial:
        partial.write_bytes(pickle.dumps(([str(Path(each).resolve()) for each in sys.path], pickled.getvalue())))
    write_text(path, _LOADER.format(name=name))
    return f"{path}:{name}"
