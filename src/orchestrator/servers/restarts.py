"""Replacing the process of a server that died, froze or hangs."""

import asyncio
from typing import Protocol

from orchestrator.servers.engine import ServerError
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.server import Server
from orchestrator.servers.state import Restart, ServerEvent
from shared.config import InferenceConfig
from shared.runtime.logs import log
from shared.runtime.tasks import first_of

MAX_BACK_OFF_SECONDS = 30
EXIT_SECONDS = 2  # from a killed process closing its sockets to its exit


class ServerProcess(Protocol):
    """The program behind one server's address."""

    async def start(self) -> None: ...

    async def wait(self) -> Exception:
        """Returns when it has ended, with the account of that."""

    async def kill(self) -> None: ...


async def keep_running(fleet: Fleet, server: Server, process: ServerProcess, config: InferenceConfig) -> None:
    """Call once the server has answered. Returns when it has failed too many times in a row."""

    async def wait_for_fault() -> Exception:
        try:
            async with asyncio.timeout(config.startup_timeout):
                await fleet.changes.until(lambda: server.state.is_reachable)
        except TimeoutError:
            return ServerError(f"{server.url} did not come up within {config.startup_timeout:g} s")
        server.restart = None
        fleet.changes.announce()
        await fleet.changes.until(lambda: server.needs_new_process)
        error = server.error or ServerError(f"{server.url} stopped answering")
        if not server.state.is_reachable:  # if its process is ending, that says more than a broken connection
            await asyncio.sleep(EXIT_SECONDS)
        return error

    num_restarts, num_groups = 0, server.num_groups
    server.is_restartable = True
    while True:
        cause = await first_of(process.wait(), wait_for_fault())
        num_restarts = 1 + num_restarts * (server.num_groups == num_groups)
        num_groups = server.num_groups
        server.is_restartable = num_restarts <= config.max_restarts
        server.restart = Restart.PENDING if server.is_restartable else None
        if not server.is_restartable:
            server.forget_process(cause)
            limit = f"It is not restarted{' again' * (num_restarts > 1)}: inference.max_restarts = {num_restarts - 1}."
            fleet.lose(server, ServerError(f"{cause}\n{limit}", needs_restart=True), ServerEvent.WENT_SILENT)
            return await process.kill()
        fleet.lose(server, ServerError(str(cause).splitlines()[0]), ServerEvent.WENT_SILENT)
        await process.kill()
        log.debug(f"Restarting {server.url} ({num_restarts} of {config.max_restarts} in a row): {cause}")
        await asyncio.sleep(min(2 ** min(num_restarts - 1, 10) - 1, MAX_BACK_OFF_SECONDS))
        await fleet.changes.until(lambda: not fleet.is_asleep)  # a colocated server needs the device to start
        server.restart = Restart.STARTING
        server.forget_process(cause)
        await process.start()
