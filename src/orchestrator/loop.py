"""The training loop."""

import asyncio
from dataclasses import dataclass

from orchestrator.buffer import Buffer
from orchestrator.checkpoints import Checkpointer
from orchestrator.envs.rewards import Progress
from orchestrator.evaluation import Evaluator
from orchestrator.fleet import Fleet
from orchestrator.journal import Journal
from orchestrator.metrics import group_metrics, progress_line
from orchestrator.schedule import last_step, learning_rate
from orchestrator.stream import Stream
from orchestrator.trainer_client import TrainerClient
from shared.config import Config
from shared.logs import log
from shared.teardown import uninterrupted


@dataclass
class Loop:
    config: Config
    buffer: Buffer
    stream: Stream
    trainer: TrainerClient
    fleet: Fleet
    evaluator: Evaluator
    journal: Journal
    checkpoints: Checkpointer
    evaluated_step: int | None

    async def run(self) -> None:
        self._step_start = _now()
        async with asyncio.TaskGroup() as tasks:
            await self.trainer.save_weights_for_sampler()  # its checks come before any rollout
            streaming = tasks.create_task(self.stream.run())
            publishing = tasks.create_task(self._publish())
            while not self.buffer.is_finished:
                async for groups in self.stream.batch():
                    samples = [rollout.to_sample() for group in groups for rollout in group.trainable]
                    await self.trainer.forward_backward(samples, self.config.sampling.temperature)
                if self.buffer.is_finished:  # the last groups of the data were all dropped
                    break
                await publishing  # the last version is exported and evaluated before the next one exists
                await self.journal.flush()
                await self.trainer.finish_gradient()
                await uninterrupted(self._update())  # trainer and buffer change step together, or not at all
                publishing = tasks.create_task(self._publish())
                if self.buffer.step % self.config.ckpt.interval == 0:
                    await self.checkpoints.begin()
            streaming.cancel()
            await self.checkpoints.begin()
            await publishing
        await self._evaluate()
        log.info(f"The trained model is in {await self.trainer.keep_weights(is_final=True)}")

    async def _update(self) -> None:
        step, final_step = self.buffer.step + 1, last_step(self.config, self.buffer.contents)
        metrics = await self.trainer.optim_step(learning_rate(self.config.trainer.optim, step, final_step))
        groups = self.stream.commit_step()
        metrics |= group_metrics(step, groups) | {"time/step": _now() - self._step_start}
        for env, pools in self.buffer.pools.items():
            metrics |= {f"env/{env}/pool/{name}": size for name, size in pools.sizes.items()}
        self._step_start = _now()
        rules = {"max_staleness": self.config.buffer.max_staleness, "first_draw": self.buffer.contents.first_draw}
        self.journal.write_step(step, groups, rules, metrics)
        log.info(progress_line(step, final_step, metrics))

    async def _publish(self) -> None:
        """Runs beside the next step's generation and gradient."""
        step, keep_every = self.buffer.step, self.config.ckpt.keep_weights_every
        if not self.fleet.target or step - self.fleet.target.version >= self.config.inference.sync_interval:
            await self.trainer.save_weights_for_sampler()
        await self.trainer.yield_device()
        if step and keep_every and step % keep_every == 0:
            await self.trainer.keep_weights()
        if step % self.config.eval.interval == 0:
            await self._evaluate()

    async def _evaluate(self) -> None:
        step, start = self.buffer.step, _now()
        if self.config.eval.env and step != self.evaluated_step:
            await self.trainer.save_weights_for_sampler()
            metrics = await self.evaluator.evaluate(Progress(step, last_step(self.config, self.buffer.contents)))
            assert self.fleet.target
            self.journal.write_metrics(
                step, metrics | {"eval/version": self.fleet.target.version, "time/eval": _now() - start}
            )
            self.evaluated_step = step
            rewards = (f"{env.name} {metrics[f'eval/{env.name}/reward']:.3f}" for env in self.config.eval.env)
            log.info(f"eval at step {step}: {', '.join(rewards)}")


def _now() -> float:
    return asyncio.get_running_loop().time()
