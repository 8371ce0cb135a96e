"""`tandem plan`: memory from the model's config, and then speed, if [plan] describes a workload."""

from collections.abc import Iterator

from shared.config import Config
from shared.errors import InputError
from tandem.plan.memory import MemoryPlan
from tandem.plan.sweep import sweep

_WORKLOAD_KEYS = ("run", "median_length", "rollout_speed", "server_speed", "step_seconds")


def plan_lines(config: Config) -> Iterator[str]:
    """Each as soon as it is known."""
    has_workload = config.plan.first_changed(*_WORKLOAD_KEYS)
    try:
        yield from ["Memory is estimated for language models only."] if config.diffusion else MemoryPlan(config).lines()
    except InputError as error:
        if not has_workload:
            raise
        yield f"There is no estimate of memory: {error}"
    yield ""
    yield from sweep(config) if has_workload else ["To predict speed too, set plan.run to an earlier run's folder."]
