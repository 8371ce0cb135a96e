"""The training loop."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import Group
from orchestrator.envs.reward_styles import Progress
from orchestrator.monitor.metrics import buffer_metrics, group_metrics
from orchestrator.monitor.timing import StepTimer
from orchestrator.rollouts.evaluation import Evaluator
from orchestrator.rollouts.producer import RolloutProducer
from orchestrator.training.client import Trainer
from orchestrator.training.schedule import last_step, learning_rate
from orchestrator.training.token_advantages import TokenAdvantages, to_samples
from orchestrator.training.weight_sync import WeightSync
from shared.config import Config
from shared.runtime.clock import now
from shared.runtime.teardown import uninterrupted

BATCHING_WAIT = 0.05  # how long to hold a ready group back for others, as a share of the trainer's time for a step


class Recorder(Protocol):
    """Where the results go: the run folder's log, or the planner's memory."""

    def write_step(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None: ...
    def write_evaluation(self, step: int, metrics: dict[str, float]) -> None: ...
    async def flush(self) -> None: ...


@dataclass
class Loop:
    """The one loop. On-policy, asynchronous, colocated and simulated runs differ in a number or in these objects."""

    config: Config
    buffer: Buffer
    producer: RolloutProducer
    token_advantages: TokenAdvantages
    trainer: Trainer
    weight_sync: WeightSync
    evaluator: Evaluator
    recorder: Recorder
    begin_checkpoint: Callable[[], Awaitable[None]]
    evaluated_step: int | None = None

    def __post_init__(self) -> None:
        self.fleet = self.weight_sync.fleet
        self.timer = StepTimer(self.fleet)
        self._batching_seconds = 0.0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            await self.weight_sync.sync(self.trainer.weights)  # its checks come before any rollout
            self.timer.restart()
            producing = tasks.create_task(self.producer.run())
            publishing = tasks.create_task(self._publish())
            while not self.buffer.is_finished:
                while groups := await self.timer.wait("wait_rollouts", self.producer.take(self._batching_seconds)):
                    samples = to_samples(groups, self.token_advantages)
                    await self.trainer.forward_backward(samples, self.config.sampling.temperature)
                if self.buffer.is_finished:  # the last groups of the data were all dropped
                    break
                await self.timer.wait("wait_sync", publishing)  # a version is exported and evaluated before the next
                await self.recorder.flush()
                await self.trainer.finish_gradient()
                await uninterrupted(self._update())  # trainer and buffer change step together, or not at all
                if self._is_sync_due:  # the trainer works in order, so the export must go before the next gradient
                    self.weight_sync.transport.queue_export(self.trainer.weights)
                publishing = tasks.create_task(self._publish())
                if self.buffer.step % self.config.ckpt.interval == 0:
                    await self.begin_checkpoint()
            producing.cancel()
            await self.begin_checkpoint()
            await publishing
        await self._evaluate()

    @property
    def _is_sync_due(self) -> bool:
        assert self.fleet.target
        return self.buffer.step - self.fleet.target.version >= self.config.inference.sync_interval

    async def _update(self) -> None:
        """Take the optimizer step, end its groups in the buffer, and record the step."""
        step = self.buffer.step + 1
        lr = learning_rate(self.config.trainer.optim, step, last_step(self.config, self.buffer.contents))
        metrics = await self.trainer.optim_step(lr)
        groups = self.producer.commit_step()
        self._batching_seconds = BATCHING_WAIT * metrics.get("time/trainer", 0)
        metrics |= group_metrics(step, groups) | self.timer.step_timings() | buffer_metrics(self.buffer)
        self.recorder.write_step(step, groups, metrics)

    async def _publish(self) -> None:
        """Sync the new weights to the servers, and keep and evaluate them if due. Overlaps the next step."""
        step = self.buffer.step
        keep_every = self.config.ckpt.keep_weights_every
        if self._is_sync_due:
            await self.timer.wait("sync", self.weight_sync.sync(self.trainer.weights))
        await self.trainer.yield_device()
        if step and keep_every and step % keep_every == 0:
            await self.trainer.keep_weights()
        if step % self.config.eval.interval == 0:
            await self._evaluate()

    async def _evaluate(self) -> None:
        step = self.buffer.step
        if self.config.eval.env and step != self.evaluated_step:
            start = now()
            await self.weight_sync.sync(self.trainer.weights)
            progress = Progress(step, last_step(self.config, self.buffer.contents))
            metrics = await self.timer.wait("eval", self.evaluator.evaluate(progress))
            assert self.fleet.target
            metrics |= {"eval/version": self.fleet.target.version, "time/eval": now() - start}
            self.recorder.write_evaluation(step, metrics)
            self.evaluated_step = step
