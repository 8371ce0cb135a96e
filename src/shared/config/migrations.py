"""The merged models of earlier releases, which had no record, could be in 16 bits, and were not kept by a run."""

from collections.abc import Callable
from pathlib import Path

from shared.config.model_files import ADAPTER_CONFIG, merged_cache, read_model_json
from shared.config.toml_files import read_last_config
from shared.runtime.layout import RunFolder


def is_merged_by_place(folder: Path) -> bool:
    is_beside_adapter = folder.name == "merged" and (folder.parent / ADAPTER_CONFIG).is_file()
    is_in_place = folder.parent == merged_cache() or folder == RunFolder(folder.parent).starting_model
    return folder.is_dir() and (is_beside_adapter or is_in_place)


def is_exact_merge(folder: Path) -> bool:
    return folder.is_dir() and (read_model_json(str(folder), "config.json") or {}).get("dtype") == "float32"


def unkept_starting_model(run: RunFolder, name: str, merge: Callable[[], str], *, may_have_moved: bool) -> str | None:
    """The merged model that such a run began on, which it took in whatever type. `merge` makes one of `name`."""
    model = read_last_config(run).get("model")
    begun = Path(model.get("name", "") if isinstance(model, dict) else "")
    if begun.parent == merged_cache():
        return merged if (merged := merge()) == str(begun) else None
    for folder in filter(is_merged_by_place, (Path(name), Path(name) / "merged")):
        if folder == begun or (may_have_moved and folder.name == begun.name):
            return str(folder)
    return None
