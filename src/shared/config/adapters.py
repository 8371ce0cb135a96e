"""A LoRA adapter as `model.name` or `teacher.name`. It stands for its base model with the adapter merged in."""

import hashlib
import os
import subprocess
from pathlib import Path

from filelock import FileLock

from shared.config.model_files import has_file, model_file, read_model_json
from shared.config.root import Config
from shared.errors import InputError
from shared.runtime.logs import log
from shared.runtime.processes import module_command

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def with_adapters_merged(config: Config) -> Config:
    """In place. Trainer and servers then see an ordinary model, which a new adapter can go on top of."""
    if not config.diffusion:
        config.model.name = _as_model(config.model.name, "model.name")
    if config.teacher and config.teacher.name and not config.teacher.urls:
        config.teacher.name = _as_model(config.teacher.name, "teacher.name")
    return config


def _as_model(name: str, key: str) -> str:
    if has_file(name, "config.json") is not False or not has_file(name, ADAPTER_CONFIG):
        return name
    if (Path(name) / "merged" / "config.json").is_file():  # a run writes this beside its last adapter
        return str(Path(name) / "merged")
    files = [model_file(name, each) for each in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    base = (read_model_json(name, ADAPTER_CONFIG) or {}).get("base_model_name_or_path")
    if not (base and all(files)):
        raise InputError(f"{key}: the adapter {name} needs {ADAPTER_WEIGHTS}, and a base model in {ADAPTER_CONFIG}")
    if not has_file(base, "config.json"):
        raise InputError(f"{key}: cannot find {base}, which {ADAPTER_CONFIG} names as the base of the adapter {name}")
    digest = hashlib.sha256()
    for path in filter(None, files):
        digest.update(path.read_bytes())
    for path in sorted(Path(base).glob("*.safetensors")):  # a folder may get other weights under the same name
        digest.update(str(path.stat().st_mtime_ns).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    merged = cache / "tandem" / "merged" / digest.hexdigest()[:20]
    merged.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(merged.with_suffix(".lock")):
        if not merged.exists():
            log.info(f"Merging the adapter {name} into {base}, once, as {merged}")
            command = [*module_command("shared.modeling.merging"), name, base, str(merged)]  # it needs torch
            if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
                raise InputError(f"{key}: cannot merge the adapter {name} into {base}: {done.stderr[-600:].strip()}")
    return str(merged)
