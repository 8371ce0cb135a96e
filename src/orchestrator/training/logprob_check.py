"""Checking that the servers really hold the trainer's weights, by having both score the same few actions.

A step's own gap cannot tell: with staleness, sampler and trainer are meant to differ.
"""

import asyncio
import math

from orchestrator.rollouts.probes import Probe
from orchestrator.servers.engine import RequestRefused, ServerError
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.server import Server
from orchestrator.training.colocation import Devices
from orchestrator.training.connection import TrainerConnection
from shared.config import Config
from shared.errors import InputError, TandemError
from shared.rpc.samples import Sample
from shared.runtime.logs import log

SYNCS_BETWEEN_CHECKS = 3


class LogprobCheck:
    """Compares every server with the trainer after the first sync, every third one, and one that follows a join."""

    def __init__(
        self, config: Config, trainer: TrainerConnection, fleet: Fleet, devices: Devices, probe: Probe
    ) -> None:
        self._trainer, self._fleet, self._devices = trainer, fleet, devices
        self._probe = probe
        self._temperature = config.sampling.temperature
        self._default_limit = config.inference.max_logprob_gap
        self._timeout = config.inference.group_timeout
        self._limits: dict[Server, float] = {}
        self._num_syncs = 0

    async def after_sync(self) -> None:
        """Call while the trainer is still at the version that the servers hold."""
        has_newcomer = any(server.weights and server not in self._limits for server in self._fleet.servers)
        is_first = self._num_syncs == 0
        is_due = has_newcomer or self._num_syncs % SYNCS_BETWEEN_CHECKS == 0
        self._num_syncs += 1
        if not is_due or not (faults := await self._faults()):
            return
        if is_first:
            raise InputError(
                f"{next(iter(faults.values()))}: start the server with this model, its overrides and no quantization, "
                "or raise inference.max_logprob_gap."
            )
        await asyncio.gather(*(self._fleet.reload(server, fault) for server, fault in faults.items()))
        if faults := await self._faults():
            raise TandemError(f"{next(iter(faults.values()))}, even after a second load: it ignores updates")
        log.warning("A server had missed an update. Its last rollouts may be staler than their recorded version.")

    async def _faults(self) -> dict[Server, str]:
        servers = [server for server in self._fleet.servers if server.weights]
        probes = await asyncio.gather(*map(self._sample, servers))
        await self._devices.for_model()
        faults = {}
        for server, samples in zip(servers, probes, strict=True):
            if samples:
                gap, is_float32 = await self._trainer.measure_gap(samples, self._temperature)
                is_exact = is_float32 and gap < self._probe.float32_limit / 10
                first_limit = min(self._probe.float32_limit if is_exact else math.inf, self._default_limit)
                if not gap <= (limit := self._limits.setdefault(server, first_limit)):
                    faults[server] = (
                        f"{server.url} and the trainer differ by {gap:.2g} in log-probability "
                        f"at version {self._trainer.version}, where the limit is {limit:g}"
                    )
        await self._devices.for_servers()
        return faults

    async def _sample(self, server: Server) -> list[Sample]:
        is_exact = self._limits.get(server, math.inf) <= self._probe.float32_limit
        try:
            async with asyncio.timeout(self._timeout):
                return await self._probe.sample(server, self._num_syncs, is_exact=is_exact)
        except TimeoutError:
            self._fleet.lose(server, ServerError(f"{server.url} generated nothing in {self._timeout:g} s"))
            return []
        except ServerError:
            return []  # the fleet deals with a server that does not work
        except RequestRefused as error:
            raise InputError(f"a server refuses Tandem's requests: {error}") from None
