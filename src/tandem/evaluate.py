"""`tandem eval`: scoring a published model or saved weights, with no trainer."""

import json
import secrets
import shutil
import tempfile
from pathlib import Path

from orchestrator.clients import connect_servers
from orchestrator.envs.environment import open_environments
from orchestrator.envs.reward_styles import Progress
from orchestrator.envs.teacher import Teacher
from orchestrator.rollouts.evaluation import Evaluator
from orchestrator.servers.weights import WeightsId, WeightsKind
from orchestrator.training.weight_files import SavedWeights
from orchestrator.training.weight_network import as_configured, check_transport
from orchestrator.training.weight_sync import WeightSync
from orchestrator.workers.pool import WorkerPools
from shared.config import Config, LoraConfig
from shared.config.model_files import MODEL_INDEX
from shared.errors import InputError
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log
from shared.runtime.teardown import Teardown


async def evaluate(config: Config, weights: Path | None) -> dict[str, float]:
    """Leaves the run folder alone. Logs go to a folder of their own, which stays only if something failed."""
    if not config.eval.env:
        raise InputError("eval.env: there is nothing to evaluate. Add an [[eval.env]] table with `data` and `reward`.")
    if config.supervised:
        raise InputError("supervised: `tandem eval` samples and scores replies. Remove that key, and set a `reward`.")
    if weights:
        check_transport(config)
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
        metrics |= await Evaluator(config, fleet, envs).evaluate(Progress(0, 0))
    return metrics


def _adapter_in(weights: Path) -> LoraConfig | None:
    if (weights / "adapter_config.json").is_file():
        return LoraConfig(rank=json.loads((weights / "adapter_config.json").read_text(encoding="utf-8"))["r"])
    if not (any(weights.glob("*.safetensors")) or (weights / MODEL_INDEX).is_file()):
        raise InputError(f"--weights: {weights} holds no model or adapter. A run keeps its own in weights/step_N.")
    return None
