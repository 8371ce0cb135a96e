"""Replacing a trainer that died, while the orchestrator and the servers live on."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

from orchestrator.buffer.buffer import Buffer
from orchestrator.scheduling.producer import RolloutProducer
from orchestrator.servers.fleet import Fleet
from shared.errors import TrainerLost
from shared.runtime.logs import RECOVERY, log
from shared.runtime.tasks import first_of, now


class ReplaceableTrainer(Protocol):
    """What the real trainer and the fault simulation's have beyond the loop's verbs."""

    async def watch(self) -> NoReturn:
        """Raises TrainerLost. While this is awaited, that does not end the run by itself."""

    async def wait_for_failed_pass(self) -> None: ...

    def let_fail(self) -> None: ...

    def ask_for_another(self) -> None: ...

    async def replace(self, state: Path | None) -> None:
        """Returns when the new one holds the saved state, or else the published model."""


class SavedHistory(Protocol):
    """The run's checkpoints and logs."""

    async def finish(self) -> None: ...

    async def save_at_stop(self) -> None: ...

    async def rewind(self, step: int) -> Path | None:
        """Set aside all that came after the step. Returns the trainer's state at it, if it has one."""


@dataclass
class TrainerRecovery:
    """Takes the run back to its last checkpoint for each new trainer."""

    trainer: ReplaceableTrainer
    fleet: Fleet | None
    buffer: Buffer
    producer: RolloutProducer
    history: SavedHistory
    num_restarts_left: int
    is_under_way: bool = False  # then the trainer holds nothing that may be saved

    async def until_lost(self, work: Coroutine[Any, Any, None]) -> TrainerLost | None:
        """None once the work is done. If the trainer is lost first, the work is cancelled."""
        lost = None
        try:
            await first_of(work, self.trainer.watch(), self._save_after_failed_pass())
        except* TrainerLost as group:
            lost = _first_in(group)
        return lost

    async def replace_trainer(self, lost: TrainerLost | None) -> None:
        """Raises the loss if no restart is left. A new trainer may be lost in its turn."""
        while lost:
            if not self.num_restarts_left:
                raise lost
            self.num_restarts_left -= 1
            lost = await self.until_lost(self._replace(lost))

    async def _save_after_failed_pass(self) -> None:
        """A pass that fails leaves weights and optimizer whole. This never returns, since the loss follows."""
        await self.trainer.wait_for_failed_pass()
        await self.history.save_at_stop()
        self.trainer.let_fail()
        await asyncio.Future()

    async def _replace(self, lost: TrainerLost) -> None:
        buffer, fleet, start = self.buffer, self.fleet, now()
        lines = str(lost).splitlines()
        cause = lines[-1] if "Traceback" in lines[0] else lines[0]
        log.warning(f"Replacing the trainer, which can happen {self.num_restarts_left} more times: {cause}")
        log.debug(str(lost))
        self.is_under_way = True
        self.trainer.ask_for_another()
        await self.history.finish()
        lost_step = buffer.step
        self.producer.rewind()
        num_kept = sum(bool(group.rollouts) for group in buffer.contents.pending.values())
        if fleet and (not fleet.target or fleet.target.version > buffer.step):  # a recovery may have been cut short
            await fleet.withdraw()
        await self.trainer.replace(await self.history.rewind(buffer.step))
        self.is_under_way = False
        log.warning(
            f"Recovered: a new trainer took over after {now() - start:.0f} s, at step {buffer.step} where the old one "
            f"had reached {lost_step}. It keeps {num_kept} finished groups ({cause})",
            extra=RECOVERY,
        )


def _first_in(group: BaseExceptionGroup[TrainerLost]) -> TrainerLost:
    first = group.exceptions[0]
    return _first_in(first) if isinstance(first, BaseExceptionGroup) else first
