"""The training loop."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import Group
from orchestrator.envs.rewards import Progress
from orchestrator.monitor.metrics import group_metrics
from orchestrator.monitor.timing import StepTimer
from orchestrator.rollouts.evaluation import Evaluator
from orchestrator.rollouts.producer import RolloutProducer
from orchestrator.servers.fleet import Fleet
from orchestrator.training.client import Trainer
from orchestrator.training.schedule import last_step, learning_rate
from shared.config import Config
from shared.runtime.clock import now
from shared.runtime.teardown import uninterrupted

BATCHING_WAIT = 0.05  # how long to hold a ready group back for others, as a share of the trainer's time for a step


class Record(Protocol):
    """Where the results go: the run folder's run_log, or the planner's memory."""

    def write_step(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None: ...
    def write_evaluation(self, step: int, metrics: dict[str, float]) -> None: ...
    async def flush(self) -> None: ...


@dataclass
class Loop:
    config: Config
    buffer: Buffer
    stream: RolloutProducer
    trainer: Trainer
    fleet: Fleet
    evaluator: Evaluator
    record: Record
    begin_checkpoint: Callable[[], Awaitable[None]]
    evaluated_step: int | None = None

    def __post_init__(self) -> None:
        self.timer = StepTimer(self.fleet)
        self._patience = 0.0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            await self.trainer.save_weights_for_sampler()  # its checks come before any rollout
            self.timer.restart()
            streaming = tasks.create_task(self.stream.run())
            publishing = tasks.create_task(self._publish())
            while not self.buffer.is_finished:
                while groups := await self.timer.wait("wait_rollouts", self.stream.take(self._patience)):
                    samples = [rollout.to_sample() for group in groups for rollout in group.trainable]
                    await self.trainer.forward_backward(samples, self.config.sampling.temperature)
                if self.buffer.is_finished:  # the last groups of the data were all dropped
                    break
                await self.timer.wait("wait_sync", publishing)  # a version is exported and evaluated before the next
                await self.record.flush()
                await self.trainer.finish_gradient()
                await uninterrupted(self._update())  # trainer and buffer change step together, or not at all
                publishing = tasks.create_task(self._publish())
                await asyncio.sleep(0)  # the trainer takes requests in order, and the servers wait for this export
                if self.buffer.step % self.config.ckpt.interval == 0:
                    await self.begin_checkpoint()
            streaming.cancel()
            await self.begin_checkpoint()
            await publishing
        await self._evaluate()

    async def _update(self) -> None:
        step, final_step = self.buffer.step + 1, last_step(self.config, self.buffer.contents)
        metrics = await self.trainer.optim_step(learning_rate(self.config.trainer.optim, step, final_step))
        groups, self._patience = self.stream.commit_step(), BATCHING_WAIT * metrics.get("time/trainer", 0)
        metrics |= group_metrics(step, groups) | self.timer.step_timings()
        metrics |= {f"buffer/{state}": count for state, count in self.buffer.counts().items()}
        for env, pools in self.buffer.pools.items():
            metrics |= {f"env/{env}/pool/{name}": size for name, size in pools.sizes.items()}
        self.record.write_step(step, groups, metrics)

    async def _publish(self) -> None:
        """Runs beside the next step's generation and gradient."""
        step, keep_every = self.buffer.step, self.config.ckpt.keep_weights_every
        if not self.fleet.target or step - self.fleet.target.version >= self.config.inference.sync_interval:
            await self.timer.wait("sync", self.trainer.save_weights_for_sampler())
        await self.trainer.yield_device()
        if step and keep_every and step % keep_every == 0:
            await self.trainer.keep_weights()
        if step % self.config.eval.interval == 0:
            await self._evaluate()

    async def _evaluate(self) -> None:
        step, start = self.buffer.step, now()
        if self.config.eval.env and step != self.evaluated_step:
            await self.trainer.save_weights_for_sampler()
            progress = Progress(step, last_step(self.config, self.buffer.contents))
            metrics = await self.timer.wait("eval", self.evaluator.evaluate(progress))
            assert self.fleet.target
            metrics |= {"eval/version": self.fleet.target.version, "time/eval": now() - start}
            self.record.write_evaluation(step, metrics)
            self.evaluated_step = step
