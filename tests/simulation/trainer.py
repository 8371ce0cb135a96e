"""A trainer whose weights are a stamp of all that it was trained on, with its exports and checkpoints in memory."""

import asyncio
import copy
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.servers.weights import WeightsId, WeightsKind
from orchestrator.training.weight_files import FolderUpdate
from shared.errors import TrainerLost
from tests.simulation.servers import PUBLISHED


@dataclass(frozen=True)
class TrainerState:
    stamps: tuple = (PUBLISHED,)  # of each version in its history
    trained: tuple = ()  # the seed of each group


class Trainer:
    """It is its own weight transport."""

    def __init__(self, world, state, teardown):
        self.world, self.faults, self.state, self._teardown = world, world.faults, state, teardown
        self._calls, self._lost, self._is_watched = [], asyncio.Event(), False
        self._attempt = world.next_attempt_number()

    @property
    def weights(self):
        kind = WeightsKind.ADAPTER if self.world.config.model.lora else WeightsKind.FULL
        return WeightsId("run", self._attempt, len(self.state.stamps) - 1, kind=kind)

    def die(self):
        self._lost.set()
        if not self._is_watched:
            self._teardown.fail(TrainerLost("the trainer is gone"))

    async def work(self, name, seconds):
        lost = self._lost
        await self.faults.around(name, lambda: asyncio.sleep(self.faults.rng.uniform(0, seconds)))
        if lost.is_set():
            raise TrainerLost("the trainer is gone")

    async def forward_backward(self, samples, temperature, loss):
        stamps, bound = self.state.stamps, self.world.config.buffer.max_staleness
        for sample in samples:
            for stamp in sample.tokens[1:].tolist():
                assert stamp in stamps, "a token is from weights that this history never had"
                assert stamp in stamps[-bound - 1 :], "a token is past the staleness bound"
        await self.work("forward_backward", 0.3)
        self._calls.append([(sample.tokens.tolist(), sample.advantages.tolist()) for sample in samples])

    async def optim_step(self, lr):
        await self.work("optim_step", 0.2)
        calls, self._calls, old = self._calls, [], self.state
        rounding = None if self.world.config.deterministic else self.faults.rng.random()
        stamp = zlib.crc32(repr((old.stamps, calls, lr, rounding)).encode()) >> 1
        seeds = sorted(tokens[0] for call in calls for tokens, _ in call)[:: self.world.config.group_size]
        self.state = TrainerState((*old.stamps, stamp), (*old.trained, *seeds))
        self.world.newest_version = self.weights.version
        return {"time/trainer": 0.5}

    async def finish_gradient(self):
        await asyncio.sleep(self.world.step_seconds)
        await self.work("finish_gradient", 0)

    async def yield_device(self):
        pass

    async def keep_weights(self, *, is_final=False):
        await self.work("keep_weights", 0.3)

    async def watch(self):
        self._is_watched = True
        try:
            await self._lost.wait()
        finally:
            self._is_watched = False
        raise TrainerLost("the trainer is gone")

    async def wait_for_failed_pass(self):
        await asyncio.Future()

    def ask_for_another(self):
        self._calls, self._lost = [], asyncio.Event()

    async def replace(self, state):
        await self.work("replace", 8)
        self.state, self._attempt = state, self.world.next_attempt_number()

    def queue_export(self):
        pass

    async def export(self, weights):
        stamp = self.state.stamps[-1]
        await self.work("export", 0.3)
        self.world.exports[path := Path(str(weights.version))] = stamp
        return FolderUpdate(path, weights)

    async def prune(self, in_use):
        self.world.keep_exports(lambda version: version in {each.version for each in in_use})


class Checkpoints:
    def __init__(self, world, buffer, trainer, teardown):
        self.world, self._buffer, self._trainer, self._teardown = world, buffer, trainer, teardown
        self._writing = None

    async def begin(self):
        await self.finish()
        assert self._buffer.step == self._trainer.weights.version
        cut = copy_of(self._buffer.snapshot()), self._trainer.state
        self._writing = self._teardown.spawn(self._write(cut, self.world.attempt))

    async def finish(self):
        if self._writing:
            await asyncio.wait([self._writing])

    async def rewind(self, step):
        await self.world.faults.strike("rewind")
        self.world.rewind(step, is_buffer_lost=False)
        return self.world.checkpoint[1] if self.world.checkpoint else TrainerState()

    async def _write(self, cut, attempt):
        try:
            await self._trainer.work("save_state", 2)
        except TrainerLost:
            return
        await self.world.faults.around("commit", lambda: asyncio.sleep(0.2))
        if attempt is self.world.attempt:
            self.world.checkpoint = cut
            self._buffer.undo.mark_saved(cut[0].step)


def copy_of(contents):
    """As if it had been through a file."""
    pending = {number: replace(group, newest_version=0) for number, group in contents.pending.items()}
    dropped = [replace(group, newest_version=0) for group in contents.dropped]
    return replace(copy.deepcopy(replace(contents, pending={}, dropped=[])), pending=pending, dropped=dropped)
