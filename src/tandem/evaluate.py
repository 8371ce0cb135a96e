"""`tandem eval`: scoring a published model, saved weights or a checkpoint, with no trainer."""

import re
import secrets
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from orchestrator.checkpoint.manifest import is_checkpoint, read_manifest
from orchestrator.clients import connect_servers
from orchestrator.envs.environment import open_environments
from orchestrator.envs.reward_styles import Progress
from orchestrator.envs.teacher import Teacher
from orchestrator.monitor.evaluation_log import EvaluationLog
from orchestrator.rollouts.evaluation import Evaluator, Results
from orchestrator.servers.weights import WeightsId, WeightsKind
from orchestrator.training.weight_files import SavedWeights
from orchestrator.training.weight_network import as_configured, check_transport
from orchestrator.training.weight_sync import WeightSync
from orchestrator.workers.pool import WorkerPools
from shared.config import Config, LoraConfig
from shared.config.adapters import ADAPTER_CONFIG
from shared.config.model_files import MODEL_INDEX, read_model_json
from shared.config.tables import differences
from shared.config.toml_files import read_last_config
from shared.errors import InputError
from shared.runtime.files import remove
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log
from shared.runtime.processes import module_command
from shared.runtime.teardown import Teardown
from tandem.export import base_model


async def evaluate(config: Config, weights: Path | None, output: Path | None = None) -> dict[str, float]:
    """Leaves the run folder alone, and keeps the completions in `output`.

    Logs go to a folder of their own, which stays only if something failed.
    """
    if not config.eval.env:
        raise InputError("eval.env: there is nothing to evaluate. Add an [[eval.env]] table with `data` and `reward`.")
    if config.supervised:
        raise InputError("supervised: `tandem eval` samples and scores replies. Remove that key, and set a `reward`.")
    if weights:
        check_transport(config)
    output = output or config.output_dir.with_name(f"{config.output_dir.name}-eval") / _unique_name()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output: {output} exists already. Name a new folder for the completions.")
    step = _step_of(weights)
    with ExitStack() as stack:
        if weights and is_checkpoint(weights):
            weights = stack.enter_context(_exported(config, weights, output))
        elif weights and (mismatch := _mismatch(config, _trained_as(weights))):  # a model may only have moved
            log.warning(f"--weights: {weights} {mismatch}. If the two differ, the scores are not those of that model.")
        return await _evaluate(config, weights, step, RunFolder(output))


def _unique_name() -> str:
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"


def _step_of(weights: Path | None) -> int:
    found = weights and re.fullmatch(r"step_(\d+)", weights.resolve().name)
    return int(found[1]) if found else 0


def _trained_as(weights: Path) -> dict[str, Any]:
    """The [model] table behind saved weights, as far as their run folder or their adapter's config tells it."""
    for run in map(RunFolder, weights.resolve().parents):
        if run.identity.is_file() and (model := read_last_config(run).get("model")):
            return {"overrides": {}, **model}
    base = _adapter_config(weights).get("base_model_name_or_path")
    return {"name": base} if base else {}


def _mismatch(config: Config, trained: dict[str, Any]) -> str | None:
    """The servers build the config's model, and take only tensors from the weights."""
    known: dict[str, Any] = {key: trained[key] for key in ("name", "overrides") if key in trained}
    for key, before, now in differences(known, config.model.model_dump(mode="json", include=set(known))):
        return f"was trained with model.{key} = {before!r}, but the config has {now!r}"
    return None


@contextmanager
def _exported(config: Config, checkpoint: Path, output: Path) -> Iterator[Path]:
    """Beside the output, which is likelier than a temporary folder to lie on a disk that the servers can read."""
    manifest = read_manifest(checkpoint, verify=False)
    if mismatch := _mismatch(config, manifest.origin.model | {"name": base_model(checkpoint, manifest)}):
        raise InputError(f"--weights: {checkpoint} {mismatch}")
    log.info(f"Exporting {checkpoint}")
    folder = output / "weights"
    dtype = "bfloat16" if config.model.dtype == "bfloat16" else "float32"
    command = [
        *module_command("tandem"),
        "export",
        f"--dtype={dtype}",
        "--no-merge",
        "--",
        f"{checkpoint}",
        f"{folder}",
    ]
    try:
        if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:  # it needs torch
            raise InputError(f"--weights: {done.stderr[-1000:].strip().removeprefix('error: ')}")
        yield folder
    finally:
        remove(folder)


async def _evaluate(config: Config, weights: Path | None, step: int, output: RunFolder) -> dict[str, float]:
    config = config.model_copy(deep=True)
    config.teacher = None if all(env.may_give_rewards for env in config.eval.env) else config.teacher
    config.model.lora = _adapter_in(weights) if weights else None
    config.output_dir = Path(tempfile.mkdtemp(prefix="tandem-eval-"))
    metrics: dict[str, float] = {}

    async def clear_up() -> None:
        has_failed = teardown.failure or any(metrics[f"eval/{env.name}/failed"] for env in config.eval.env)
        if has_failed and any(path.stat().st_size for path in config.output_dir.rglob("*.log")):
            log.warning(f"The logs are in {config.output_dir}")
        else:
            shutil.rmtree(config.output_dir)

    async with Teardown() as teardown:
        teardown.handle_signals()
        teardown.push("clearing up", clear_up)
        workers = WorkerPools(
            RunFolder(config.output_dir).log("rewards"), teardown, is_deterministic=config.deterministic
        )
        teacher = await Teacher.open(config, teardown)
        _, envs = await open_environments(config, [], workers, teacher)
        if teacher:
            await teacher.start()
        fleet = await connect_servers(config, teardown)
        kind = WeightsKind.ADAPTER if config.model.lora or not weights else WeightsKind.FULL
        transport = as_configured(config, SavedWeights(weights and weights.resolve()))
        await WeightSync(fleet, transport).sync(WeightsId(f"eval{secrets.token_hex(4)}", 0, 0, kind=kind))
        completions = EvaluationLog(config, output, envs)

        def keep(_: int, results: Results) -> None:
            try:
                completions.write(step, results)
            except OSError as error:  # the scores are still worth having
                log.warning(f"Cannot keep the completions in {output.root}: {error.strerror}. Choose --output.")
            else:
                log.info(f"To read the completions: tandem rollouts {shlex.quote(str(output.root))}")

        metrics |= await Evaluator(config, fleet, envs, keep).evaluate(Progress(0, 0))
    return metrics


def _adapter_config(weights: Path) -> dict[str, Any]:
    return (weights.is_dir() and read_model_json(str(weights), ADAPTER_CONFIG, "--weights")) or {}


def _adapter_in(weights: Path) -> LoraConfig | None:
    if (weights / ADAPTER_CONFIG).is_file():
        if not isinstance(rank := _adapter_config(weights).get("r"), int) or rank < 1:
            raise InputError(f"--weights: {weights} is no LoRA adapter, since its {ADAPTER_CONFIG} has no rank `r`")
        return LoraConfig(rank=rank)
    if not (any(weights.glob("*.safetensors")) or (weights / MODEL_INDEX).is_file()):
        raise InputError(
            f"--weights: {weights} holds no model, adapter or checkpoint. A run keeps its own in weights/step_N."
        )
    return None
