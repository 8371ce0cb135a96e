"""Datasets from the Hugging Face hub, and from folders that are laid out like its repositories."""

import re
from pathlib import Path
from typing import Any

import datasets
from datasets.packaged_modules.cache.cache import Cache
from huggingface_hub import constants

from shared.config import EnvConfig
from shared.config.env import public_source
from shared.errors import InputError

_ADVICE = {  # by a phrase in an error of `datasets`
    r"Config name is missing|BuilderConfig .* not found": "Choose with `subset`.",
    r"Unknown split": "Choose with `split`.",
    r"gated|cannot be accessed": "For a private or gated dataset, log in with `hf auth login` or set HF_TOKEN.",
}


def is_on_hub(data: str) -> bool:
    return not (public_source(data) or Path(data).is_absolute() or Path(data).exists())


def has_dataset_card(folder: Path) -> bool:
    return (card := folder / "README.md").is_file() and card.read_bytes().startswith(b"---")


def download_folders(data: str) -> list[Path]:
    """Where `datasets` keeps this hub dataset's own files, and what it unpacks from archives."""
    name, _ = _name_and_revision(data)
    own = Path(constants.HF_HUB_CACHE) / f"datasets--{name.replace('/', '--')}"
    return [own, Path(datasets.config.EXTRACTED_DATASETS_PATH)]


def load_split(env: EnvConfig, split: str) -> Any:
    # Each of these would ask a second host, which a mirror of the hub or a firewall may not allow.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        builder = _hub_builder(env) if is_on_hub(env.data) else datasets.load_dataset_builder(env.data, env.subset)
        builder.download_and_prepare()
        return builder.as_dataset(split)
    except Exception as error:  # those of a download and of any file format
        is_wrapper = isinstance(error, datasets.exceptions.DatasetGenerationError)
        cause = str(error.__cause__ or error if is_wrapper else error).partition("\nExample of usage")[0]
        advice = [text for phrase, text in _ADVICE.items() if re.search(phrase, cause)]
        subject = f"{env.data} is no file or folder, and" if is_on_hub(env.data) else env.data
        said = f"env {env.name}: {subject} does not load as a dataset: {cause}"
        raise InputError("\n".join([said, *advice])) from None


def _name_and_revision(data: str) -> tuple[str, str | None]:
    name, _, revision = data.removeprefix("hf://datasets/").partition("@")
    return name, revision or None


def _hub_builder(env: EnvConfig) -> Any:
    name, revision = _name_and_revision(env.data)
    builder = datasets.load_dataset_builder(name, env.subset, revision=revision)
    # With no connection, `datasets` falls back to the newest copy in its cache, whichever revision that is.
    if revision and isinstance(builder, Cache) and not builder.hash.startswith(revision):
        raise InputError(f"the hub cannot be reached, and the copy in the cache is of the commit {builder.hash}")
    return builder
