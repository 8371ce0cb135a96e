"""Models that Tandem has made from an adapter: how to tell one, and the copy that a run keeps of the one it is on."""

import os
import shutil
from pathlib import Path

from shared.config.base_model import checksum_of, hub_id, identify
from shared.config.migrations import is_merged_by_place
from shared.config.model_files import ADAPTER_WEIGHTS, read_model_json
from shared.config.root import Config
from shared.errors import TandemError
from shared.runtime.files import publishing
from shared.runtime.layout import RunFolder, is_kept, steps_in

MERGE_RECORD = "merged_from.json"
ROUNDED_MARK = ".rounded"  # in a copy for bfloat16


def record_merge(folder: Path, adapter: Path) -> None:
    (folder / MERGE_RECORD).write_text(f'{{"adapter": "{checksum_of([adapter / ADAPTER_WEIGHTS])}"}}\n')


def merged_from(folder: Path) -> str | None:
    """The checksum of the adapter that is merged into this model."""
    record = read_model_json(str(folder), MERGE_RECORD) if folder.is_dir() else None
    return record.get("adapter") if record else None


def is_merged(folder: Path) -> bool:
    return is_merged_by_place(folder) or (folder / MERGE_RECORD).is_file()


def has_results(run: RunFolder) -> bool:
    """Then its starting model is settled."""
    has_weights = any(map(is_kept, steps_in(run.weights).values()))
    return bool(steps_in(run.checkpoints)) or has_weights or run.states.exists() or run.models.exists()


def keep_starting_model(config: Config) -> None:
    """A merged model lies in a cache or in another run, so a new run takes its own copy."""
    run, model = RunFolder(config.output_dir), Path(config.model.name)
    if is_merged(model) and model != run.starting_model and not has_results(run):
        try:
            with publishing(run.starting_model) as partial:
                shutil.copytree(model, partial, copy_function=link_or_copy)
        except OSError as error:
            raise TandemError(f"cannot copy {model} to {run.starting_model}: {error}") from None


def lasting_name(config: Config) -> str:
    """Of the run's model, for its adapters to name as their base. It is never that of a cache."""
    kept, name = RunFolder(config.output_dir).starting_model, config.model.name
    return str(kept) if kept.is_dir() and identify(str(kept)) == identify(name) else hub_id(Path(name)) or name


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(Path(source).resolve(), target)
    except OSError:  # they lie on two file systems, or on one without hard links
        shutil.copyfile(source, target)
