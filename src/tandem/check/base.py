"""What `tandem check` does for any kind of model: opening the environments, and telling what it finds."""

import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.algorithms.loading import open_algorithm
from orchestrator.envs.environment import Environment
from orchestrator.rewards.roles import split_into_roles
from orchestrator.rewards.scoring import Score, Unscored
from orchestrator.workers.pool import WorkerPools
from shared.config import Config
from shared.config.handover import spawn_with_config
from shared.config.paths import private_paths
from shared.errors import InputError, describe_exit
from shared.modeling.architecture import has_experts
from shared.runtime.logs import printable, tail
from shared.runtime.placement import visible_gpus
from shared.runtime.processes import kill
from shared.runtime.teardown import Teardown
from tandem.check.harbor import check_tasks
from tandem.launcher import check_can_start


@dataclass
class Check(ABC):
    """Shows what it finds as it goes, and keeps the faults and the warnings."""

    config: Config
    reply: str | None
    num_rows: int
    show: Callable[[str], None]
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    roles: set[str] = field(default_factory=set)  # that its episodes have named

    async def run(self) -> None:
        """Raises InputError for whatever would keep a run from starting."""
        if not (self.config.env or self.config.eval.env):
            raise InputError("env: there is nothing to check. Add an [[env]] table with `data` and `reward`.")
        if self.config.trainer.routing_replay and not has_experts(self.config.model):
            raise InputError(f"trainer.routing_replay: {self.config.model.name} is no mixture of experts")
        self._try_this_machine()
        await self._try_loss()
        with tempfile.TemporaryDirectory(prefix="tandem-check-") as scratch:
            log_path = Path(scratch) / "rewards.log"
            async with Teardown() as teardown:
                workers = WorkerPools(log_path, teardown, private_paths(self.config), is_check=True)
                algorithm = self._algorithm = await open_algorithm(self.config, self.config.env, workers)
                for table, envs in (("env", algorithm.envs), ("eval.env", algorithm.eval_envs)):
                    for name, env in envs.items():
                        self._say(f"\n{table} {name}: {len(env.problems):,} problems from {env.config.data}")
                        await self._check_env(f"{table} {name}", env)
                        if env.config.has_harbor_tasks:
                            faults, warnings = await check_tasks(env, workers, self._say)
                            self.faults += [f"{table} {name}, task {each}" for each in faults]
                            self.warnings += [f"{table} {name}: {each}" for each in warnings]
            if self.faults and log_path.stat().st_size:
                self._quote("\nThe last lines from your code:", tail(log_path))
        self.warnings += [
            f"roles.{role}.own_adapter: no episode here had that role, only {', '.join(sorted(self.roles))}"
            for role in self.config.roles_with_adapters
            if self.roles and role not in self.roles
        ]
        lines = [f"Warning: {each}" for each in self.warnings] + [f"Fault: {each}" for each in self.faults]
        self._say("\n".join(["", *lines, *([] if self.faults else ["No fault was found."])]))

    @abstractmethod
    async def _check_env(self, title: str, env: Environment) -> None: ...

    def _try_this_machine(self) -> None:
        """Only warns, since a config for GPUs is often checked on a machine that has none."""
        try:
            if self.config.env:
                check_can_start(self.config, visible_gpus())
        except InputError as error:
            self.warnings.append(f"on this machine, `rl` would refuse to start. {error}")

    async def _try_loss(self) -> None:
        function, optimizer = self.config.trainer.loss.function, self.config.trainer.optim.optimizer
        if ".py:" not in function and optimizer == "adamw" and not self.config.reward_model:
            return
        process = await spawn_with_config("tandem.check.loss", self.config, stderr=subprocess.PIPE)
        try:
            assert process.stderr
            said = (await process.stderr.read()).decode(errors="replace").strip().removeprefix("error: ")
            if code := await process.wait():
                raise InputError(said or f"the process that tried the loss and the optimizer {describe_exit(code)}")
        finally:
            await kill(process)
        if ".py:" in function:
            self._say(f"trainer.loss.function: {function} gives a gradient")

    async def _try_advantages(
        self, title: str, env: Environment, tried: list[tuple[Unscored, dict[str, Score]]]
    ) -> None:
        """The user's function or class, on a group of the episodes that every reward could score."""
        is_trained = env is self._algorithm.envs.get(env.config.name)
        if not (is_trained and (self.config.advantage.function or self.config.algorithm)):
            return
        weights, episodes, group = {reward.label: reward.weight for reward in env.config.reward}, [], []
        for episode, scores in tried:
            if not any(score.failure for score in scores.values()):
                episodes.append(episode)
                parts = {name: score.value for name, score in scores.items()}
                total = sum(weights.get(name, 1) * value for name, value in parts.items())
                group.append(replace(episode.to_rollout(), reward=float(total), reward_parts=parts))
        group = [each for each in split_into_roles(episodes, group) if not each.failure]
        assigned = await self._algorithm.assign_advantages(group)
        if failure := next(filter(None, (each.failure for each in assigned)), None):
            self.faults.append(f"{title}: on the rewards {[each.reward for each in group]}, {failure}")

    def _say(self, text: str) -> None:
        self.show(printable(text))

    def _quote(self, title: str, text: str) -> None:
        """Behind a bar, so that no line of it can pass for one of ours."""
        self._say("\n".join([title, *(f"  | {line}" for line in text.split("\n"))]))


def describe_score(score: Score) -> str:
    metrics = ", ".join(f"{name} {value:.3g}" for name, value in score.metrics.items())
    details = "; ".join(filter(None, [metrics, " ".join(score.reason.split())[:300]]))
    return score.failure or f"{score.value:.3g}" + (f" ({details})" if details else "")
