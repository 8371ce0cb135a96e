"""The model that a run starts from: telling its weights from others under the same name, and finding them again."""

import functools
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from shared.config.model_files import MODEL_INDEX, model_file
from shared.errors import InputError
from shared.runtime.layout import RunFolder

BASE_RECORD = "base_model.json"  # in a saved state of the trainer, and beside an adapter
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_PIPELINE_WEIGHTS = ("**/*model*.safetensors", "**/*pytorch_model*.bin")
_OTHER_FORMATS = ["*.onnx*", "*.gguf", "*.ckpt", "*.pth", "*.msgpack", "*.h5"]


class Base(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which weights a name stood for. It has one of the two."""

    revision: str | None = None  # the hub's commit
    checksum: str | None = None  # of a folder's weight files

    def __str__(self) -> str:
        return f"revision {self.revision}" if self.revision else f"weights with the checksum {self.checksum}"


def identify(name: str) -> Base | None:
    """A hub id stands for what this machine last loaded under it. None if there are no weights to be found."""
    folder = Path(name)
    if not folder.is_dir():
        if not (config := _config_file(name)):
            return None
        folder = config.parent
    if hub_id(folder):
        return Base(revision=folder.name)
    patterns = _PIPELINE_WEIGHTS if (folder / MODEL_INDEX).is_file() else _WEIGHTS
    files = {path for pattern in patterns for path in folder.glob(pattern)}
    return Base(checksum=checksum_of(files)) if files else None


def hub_id(folder: Path) -> str | None:
    """Of the model, if this is one of its revisions in the hub's cache."""
    repository = folder.parent.parent.name
    is_cached = folder.parent.name == "snapshots" and repository.startswith("models--")
    return repository.removeprefix("models--").replace("--", "/") if is_cached else None


def checksum_of(files: Iterable[Path]) -> str:
    """Of their content. A process reads a file again only if it has changed."""

    def of_file(path: Path) -> bytes:
        status = path.stat()
        return _digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    try:
        with ThreadPoolExecutor() as threads:
            return xxhash.xxh3_128_hexdigest(b"".join(threads.map(of_file, sorted(files))))
    except OSError as error:
        raise InputError(f"model.name: cannot read {error.filename}: {error.strerror}") from None


@functools.cache
def _digest(path: Path, *version: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()


def _config_file(name: str) -> Path | None:
    with suppress(InputError):  # whatever loads the model says why
        return model_file(name, "config.json") or model_file(name, MODEL_INDEX)
    return None


def _identify_newest(name: str) -> Base | None:
    """What a loader would get now. Like this, it asks the hub first, and takes the cache's if there is no answer."""
    if not Path(name).is_dir() and (config := _config_file(name)):
        from huggingface_hub import hf_hub_download  # a quarter of a second

        with suppress(OSError, ValueError):
            hf_hub_download(name, config.name)
    return identify(name)


def check_same_base(name: str, saved: Base | None, now: Base | None) -> None:
    """A base that is unknown is taken on trust."""
    if saved and now and saved != now:
        advice = "Put those weights back, or name a folder that has them."
        if saved.revision:
            advice = f"Get that one with `hf download MODEL --revision {saved.revision}`, and name the folder it shows."
        raise InputError(f"model.name: {name} now has {now}, but training started from {saved}. {advice}")


def check_trained_on(name: str, trained: Path) -> None:
    """`trained` holds an adapter or a state of the trainer."""
    if saved := recorded_base(trained):
        check_same_base(name, saved, _identify_newest(name))


def find_base(name: str, trained: Path | str) -> str:
    """A name for the weights that an adapter or a state of the trainer goes with. `name` is the one that they had."""
    if not (saved := recorded_base(trained)) or (now := _identify_newest(name)) == saved:
        return name
    for kept in (RunFolder(folder).starting_model for folder in Path(trained).absolute().parents):
        if kept.is_dir() and identify(str(kept)) == saved:
            return str(kept)
    if saved.revision and (repository := hub_id(Path(name)) if Path(name).is_absolute() else name):
        from huggingface_hub import snapshot_download

        try:
            return str(snapshot_download(repository, revision=saved.revision, ignore_patterns=_OTHER_FORMATS))
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: cannot get {saved} of {name}, where training started: {error}") from None
    check_same_base(name, saved, now)
    return name


def record_base(folder: Path, base: Base | None) -> None:
    if base:
        (folder / BASE_RECORD).write_bytes(msgspec.json.encode(base) + b"\n")


def recorded_base(trained: Path | str) -> Base | None:
    """`trained` is a folder, or the name of an adapter."""
    path = trained / BASE_RECORD if isinstance(trained, Path) else model_file(trained, BASE_RECORD)
    if not (path and path.is_file()):
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=Base)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
