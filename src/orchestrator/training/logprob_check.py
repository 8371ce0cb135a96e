"""Checking that the servers really hold the trainer's weights, by having both score the same few actions.

A step's own gap cannot tell: with staleness, sampler and trainer are meant to differ.
"""

import asyncio
import math
from statistics import fmean

from orchestrator.rollouts.probes import Probe
from orchestrator.servers.engine import RequestRefused, ServerError
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.server import Server
from orchestrator.training.colocation import Devices
from orchestrator.training.connection import TrainerConnection
from shared.config import Config
from shared.errors import InputError, Setback, TandemError
from shared.rpc.samples import Sample
from shared.runtime.clock import now
from shared.runtime.logs import log
from shared.runtime.tasks import together

SYNCS_BETWEEN_CHECKS = 3
MIN_PATIENCE_SECONDS = 5
SYNCS_BEFORE_WARNING = 20


class LogprobCheck:
    """Compares each server with the trainer after the sync that follows its joining, and every third one after that.

    Training does not wait long for a server that has the check stand behind its rollouts. It is asked at the next sync.
    """

    def __init__(
        self, config: Config, trainer: TrainerConnection, fleet: Fleet, devices: Devices, probe: Probe
    ) -> None:
        self._trainer, self._fleet, self._devices = trainer, fleet, devices
        self._probe = probe
        self._temperature = config.sampling.temperature
        self._default_limit = config.inference.max_logprob_gap
        self._limits: dict[Server, float] = {}
        self._last_checks: dict[Server, tuple[float | None, int]] = {}  # its `joined_at` then, and the sync's number
        self._gaps: dict[Server, float] = {}  # the latest of each that passed
        self._num_syncs = 0
        self._last_sync = now()

    async def after_sync(self) -> float | None:
        """Call while the trainer is still at the version that the servers hold. Returns their mean gap to it."""
        await self._check()
        return fmean(self._gaps.values()) if self._gaps else None

    async def _check(self) -> None:
        is_first = self._num_syncs == 0
        patience = None if is_first else max(MIN_PATIENCE_SECONDS, (now() - self._last_sync) / 2)
        self._num_syncs += 1
        faults = await self._faults(list(filter(self._is_due, self._fleet.servers)), patience)
        self._last_sync = now()
        if not faults:
            return
        if is_first:
            raise InputError(
                f"{next(iter(faults.values()))}: start the server with this model, its overrides and no quantization, "
                "or raise inference.max_logprob_gap."
            )
        await asyncio.gather(*(self._fleet.reload(server, fault) for server, fault in faults.items()))
        if still := await self._faults([server for server in faults if server.weights], None):
            raise TandemError(f"{next(iter(still.values()))}, even after a second load: it ignores updates")
        log.warning("A server had missed an update. Its last rollouts may be staler than their recorded version.")

    def _is_due(self, server: Server) -> bool:
        if server.weights != self._fleet.target:
            return False
        joined_at, sync = self._last_checks.get(server, (None, 0))
        if self._num_syncs - sync == SYNCS_BEFORE_WARNING:
            log.warning(
                f"{server.url} has been too busy for {SYNCS_BEFORE_WARNING} syncs to show that it takes the updates. "
                "Start vLLM with --scheduling-policy priority."
            )
        return joined_at != server.joined_at or self._num_syncs - sync >= SYNCS_BETWEEN_CHECKS

    async def _faults(self, servers: list[Server], patience: float | None) -> dict[Server, str]:
        if not servers:
            return {}
        probes = await together(self._sample(server, patience) for server in servers)
        await self._devices.for_model()
        faults = {}
        for server, samples in zip(servers, probes, strict=True):
            if samples:
                self._last_checks[server] = server.joined_at, self._num_syncs
                gap, is_float32 = await self._trainer.measure_gap(samples, self._temperature)
                is_exact = is_float32 and gap < self._probe.float32_limit / 10
                first_limit = min(self._probe.float32_limit if is_exact else math.inf, self._default_limit)
                if gap <= (limit := self._limits.setdefault(server, first_limit)):
                    self._gaps[server] = gap
                else:
                    faults[server] = (
                        f"{server.url} and the trainer differ by {gap:.2g} in log-probability "
                        f"at version {self._trainer.version}, where the limit is {limit:g}"
                    )
        await self._devices.for_servers()
        return faults

    async def _sample(self, server: Server, patience: float | None) -> list[Sample]:
        is_exact = self._limits.get(server, math.inf) <= self._probe.float32_limit
        try:
            async with asyncio.timeout(patience):
                return await self._probe.sample(server, self._num_syncs, is_exact=is_exact)
        except (TimeoutError, ServerError, Setback):
            return []  # the fleet deals with a server that does not work
        except RequestRefused as error:
            raise InputError(f"a server refuses Tandem's requests: {error}") from None
