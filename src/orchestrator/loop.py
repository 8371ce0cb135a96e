"""The training loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

from orchestrator.buffer.buffer import Buffer
from orchestrator.buffer.groups import Group
from orchestrator.checkpoint.best import BestWeights
from orchestrator.monitor.metrics import buffer_metrics, group_metrics, meaningful, split_gap
from orchestrator.rewards.styles import Progress
from orchestrator.scheduling.producer import RolloutProducer
from orchestrator.scheduling.timing import StepTimer
from orchestrator.servers.pinning import PinnedServersLost
from orchestrator.training.client import Trainer
from orchestrator.training.gradient_watch import GradientWatch
from orchestrator.training.schedule import last_step, learning_rate
from orchestrator.training.token_advantages import TokenAdvantages, to_samples
from orchestrator.training.weight_sync import WeightSync
from shared.config import Config
from shared.runtime.clock import now
from shared.runtime.logs import log
from shared.runtime.tasks import first_of, uninterrupted

BATCHING_WAIT = 0.05  # how long to hold a ready group back for others, as a share of the trainer's time for a step


class Recorder(Protocol):
    """Where the results go: the run folder's log, or the planner's memory."""

    def write_step(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None: ...
    def write_evaluation(self, step: int, metrics: dict[str, float]) -> None: ...
    async def flush(self) -> None: ...


class Evaluation(Protocol):
    """What scores the current weights on held-out data: by the servers' rollouts, or by the trainer's loss."""

    async def evaluate(self, progress: Progress) -> dict[str, float]: ...


class Checkpoints(Protocol):
    """What saves the buffer and the trainer, while the loop goes on."""

    async def begin(self) -> None: ...
    async def finish(self) -> None: ...


Train = Callable[[], Coroutine[Any, Any, None]]


@dataclass
class Loop:
    """The one loop. On-policy, colocated, supervised and simulated runs differ in a number or in these objects."""

    config: Config
    buffer: Buffer
    producer: RolloutProducer
    token_advantages: TokenAdvantages
    trainer: Trainer
    weight_sync: WeightSync
    evaluator: Evaluation
    recorder: Recorder
    checkpoints: Checkpoints
    evaluated_steps: set[int] = field(default_factory=set)
    best: BestWeights | None = None

    def __post_init__(self) -> None:
        self.fleet = self.weight_sync.fleet
        self.timer = StepTimer(self.fleet)
        self._gradients = GradientWatch()
        self._batching_seconds = 0.0
        self._evaluating: asyncio.Task[None] | None = None  # beside training
        self._evaluating_step = 0

    async def run(self, supervise: Callable[[Train], Awaitable[None]] = lambda train: train()) -> None:
        """`supervise` may call its argument again with a new trainer, after `rewind`. Generation goes on meanwhile."""
        await self.weight_sync.sync(self.trainer.weights)  # its checks come before any rollout
        async with asyncio.TaskGroup() as tasks:
            producing = tasks.create_task(self.producer.run())
            await supervise(self._train)
            producing.cancel()

    def rewind(self) -> None:
        """Go back to the last checkpoint."""
        self.producer.rewind()
        self.evaluated_steps = {step for step in self.evaluated_steps if step <= self.buffer.step}

    async def _train(self) -> None:
        await self.weight_sync.sync(self.trainer.weights)
        if self.best:
            await self.best.judge_start(self.buffer.step)
        self.timer.restart()
        async with asyncio.TaskGroup() as tasks:
            publishing = tasks.create_task(self._publish(tasks))
            while not self.buffer.is_finished:
                while groups := await self.timer.wait("wait_rollouts", self.producer.take(self._batching_seconds)):
                    samples = to_samples(groups, self.token_advantages)
                    await self.trainer.forward_backward(samples, self.config.sampling.temperature)
                if self.buffer.is_finished:  # the last groups of the data were all dropped
                    break
                await self.timer.wait("wait_sync", publishing)  # a version is on the servers before the next
                await self.timer.wait("wait_rollouts", self.producer.finish_version())
                await self.recorder.flush()
                await self.trainer.finish_gradient()
                await uninterrupted(self._update())  # trainer and buffer change step together, or not at all
                if self._is_sync_due:  # the trainer works in order, so the export must go before the next gradient
                    self.weight_sync.transport.queue_export(self.trainer.weights)
                publishing = tasks.create_task(self._publish(tasks))
                if self.buffer.step % self.config.ckpt.interval == 0:
                    await self.checkpoints.begin()
            self.producer.cancel_running()
            await self.checkpoints.begin()
        if self.config.eval.env and self.buffer.step not in self.evaluated_steps:
            await self._prepare_evaluation()
            await self._evaluate(self._progress)
        await self.trainer.keep_weights(is_final=True)
        await self.checkpoints.finish()

    @property
    def _is_sync_due(self) -> bool:
        is_in_turn = self.buffer.step % self.config.inference.sync_interval == 0
        return is_in_turn and self.fleet.target != self.trainer.weights

    async def _update(self) -> None:
        """Take the optimizer step, end its groups in the buffer, and record the step."""
        step = self.buffer.step + 1
        lr = learning_rate(self.config.trainer.optim, step, last_step(self.config, self.buffer.contents))
        metrics = await self.trainer.optim_step(lr)
        groups = self.producer.commit_step()
        self._batching_seconds = BATCHING_WAIT * metrics.get("time/trainer", 0)
        metrics |= group_metrics(step, groups) | self.timer.step_timings() | buffer_metrics(self.buffer)
        metrics |= split_gap(metrics, self.weight_sync.mismatch)
        self.recorder.write_step(step, groups, meaningful(metrics, self.config))
        self._gradients.check(metrics, groups)

    async def _publish(self, tasks: asyncio.TaskGroup) -> None:
        """Sync the new weights to the servers, and keep and evaluate them if due. Overlaps the next step."""
        step = self.buffer.step
        keep_every = self.config.ckpt.keep_weights_every
        if self._is_sync_due:
            await self.timer.wait("sync", self.weight_sync.sync(self.trainer.weights))
        await self.trainer.yield_device()
        if step and keep_every and step % keep_every == 0:
            await self.trainer.keep_weights()
        if self._is_evaluation_due and self._evaluating:
            await asyncio.wait([self._evaluating])
        if self._is_evaluation_due:
            await self._prepare_evaluation()
            if not self.buffer.is_finished and self.fleet.pinned.begin():
                self._evaluating = tasks.create_task(self._evaluate_on_held_servers(self._progress))
                self._evaluating.add_done_callback(lambda _: self.fleet.pinned.end())
                self._evaluating_step = step
            else:
                await self._evaluate(self._progress)

    @property
    def _is_evaluation_due(self) -> bool:
        """If a failure has cut the last one short, the newest weights take its place."""
        step, under_way = self.buffer.step, [self._evaluating_step] if self.fleet.pinned.servers else []
        last = max([*self.evaluated_steps, *under_way], default=-1)
        return bool(self.config.eval.env) and last < step - step % self.config.eval.interval

    @property
    def _progress(self) -> Progress:
        return Progress(self.buffer.step, last_step(self.config, self.buffer.contents, as_the_step_began=True))

    async def _prepare_evaluation(self) -> None:
        await self.weight_sync.sync(self.trainer.weights)
        if self.best:  # the trainer may have moved on by the time that the score is known
            await self.best.save_candidate()

    async def _evaluate_on_held_servers(self, progress: Progress) -> None:
        try:
            await first_of(self._evaluate(progress), self.fleet.pinned.watch())
        except PinnedServersLost:
            log.warning(f"The servers that were evaluating step {progress.global_step} failed. A later one will be.")

    async def _evaluate(self, progress: Progress) -> None:
        start, step = now(), progress.global_step
        metrics = await self.timer.wait("eval", self.evaluator.evaluate(progress))
        if self.best:
            await uninterrupted(self.best.judge(step, metrics, self.buffer.step))
        self.recorder.write_evaluation(step, metrics | {"eval/version": step, "time/eval": now() - start})
        self.evaluated_steps.add(step)
