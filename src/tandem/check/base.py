"""What `tandem check` does for any kind of model: opening the environments, and telling what it finds."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.envs.environment import Environment, open_environments
from orchestrator.envs.rewards import Score
from orchestrator.envs.teacher import Teacher
from orchestrator.workers.pool import WorkerPools
from shared.config import Config
from shared.errors import InputError
from shared.runtime.logs import printable, tail
from shared.runtime.teardown import Teardown


@dataclass
class Check(ABC):
    """Shows what it finds as it goes, and keeps the faults and the warnings."""

    config: Config
    reply: str | None
    num_rows: int
    show: Callable[[str], None]
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    async def run(self) -> None:
        """Raises InputError for whatever would keep a run from starting."""
        if not (self.config.env or self.config.eval.env):
            raise InputError("env: there is nothing to check. Add an [[env]] table with `data` and `reward`.")
        with tempfile.TemporaryDirectory(prefix="tandem-check-") as scratch:
            log_path = Path(scratch) / "rewards.log"
            async with Teardown() as teardown:
                await Teacher.open(self.config, teardown)  # for its checks
                both = await open_environments(self.config, self.config.env, WorkerPools(log_path, teardown))
                for table, envs in zip(("env", "eval.env"), both, strict=True):
                    for name, env in envs.items():
                        self._say(f"\n{table} {name}: {len(env.problems):,} problems from {env.config.data}")
                        await self._check_env(f"{table} {name}", env)
            if self.faults and log_path.stat().st_size:
                self._quote("\nThe last lines from your code:", tail(log_path))
        lines = [f"Warning: {each}" for each in self.warnings] + [f"Fault: {each}" for each in self.faults]
        self._say("\n".join(["", *lines, *([] if self.faults else ["No fault was found."])]))

    @abstractmethod
    async def _check_env(self, title: str, env: Environment) -> None: ...

    def _say(self, text: str) -> None:
        self.show(printable(text))

    def _quote(self, title: str, text: str) -> None:
        """Behind a bar, so that no line of it can pass for one of ours."""
        self._say("\n".join([title, *(f"  | {line}" for line in text.split("\n"))]))


def describe_score(score: Score) -> str:
    metrics = ", ".join(f"{name} {value:.3g}" for name, value in score.metrics.items())
    return score.failure or f"{score.value:.3g}" + (f" ({metrics})" if metrics else "")
