"""The servers that the orchestrator starts for itself, and replacing one that died, froze or hangs."""

import asyncio
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from orchestrator.servers.engine import Engine, ServerError
from orchestrator.servers.fleet import Fleet, Manager, ProcessState
from orchestrator.servers.server import Server
from shared.config import Config, InferenceConfig
from shared.config.cli import API_KEY_VARIABLE
from shared.config.handover import spawn_with_config
from shared.errors import InputError, TandemError, describe_exit
from shared.runtime.cores import compact_heap, fixed_share
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log, tail
from shared.runtime.placement import Placement, place, place_servers_alone, visible_gpus
from shared.runtime.processes import kill
from shared.runtime.tasks import cancel_all, first_of
from shared.runtime.teardown import Teardown

MAX_BACK_OFF_SECONDS = 30
EXIT_SECONDS = 2  # from a killed process closing its sockets to its exit


@dataclass
class ServerProcess:
    """The `inference` command behind one server's address."""

    config: Config
    env: dict[str, str]
    log_path: Path

    async def start(self) -> None:
        self._process = await spawn_with_config("inference", self.config, self.env, self.log_path)

    async def wait(self) -> TandemError:
        """Returns when it has ended, with the account of that."""
        code = await self._process.wait()
        account = f"the server {describe_exit(code)}; see {self.log_path}\n{tail(self.log_path)}"
        return InputError(account) if code == InputError.exit_code else TandemError(account)

    async def kill(self) -> None:
        await kill(self._process)


async def keep_running(fleet: Fleet, server: Server, process: ServerProcess, config: InferenceConfig) -> None:
    """Restart a server that has answered whenever it fails. Returns when it has failed too many times in a row."""

    async def wait_for_fault() -> Exception:
        if not await fleet.wait(config.startup_timeout, unless=lambda: server.state.is_reachable):
            return ServerError(f"{server.url} did not come up within {config.startup_timeout:g} s")
        fleet.processes[server] = ProcessState.RUNNING
        fleet.changes.announce()
        await fleet.changes.until(lambda: server.needs_new_process)
        error = server.error or ServerError(f"{server.url} stopped answering")
        if not server.state.is_reachable:  # wait in case its process is ending, which gives a better account
            await asyncio.sleep(EXIT_SECONDS)
        return error

    num_restarts, num_groups = 0, fleet.num_groups[server]
    fleet.processes[server] = ProcessState.RUNNING
    while True:
        cause = await first_of(process.wait(), wait_for_fault())
        num_restarts = num_restarts + 1 if fleet.num_groups[server] == num_groups else 1
        num_groups = fleet.num_groups[server]
        if num_restarts > config.max_restarts:
            del fleet.processes[server]
            server.forget_process(cause)
            limit = f"It is not restarted{' again' * (num_restarts > 1)}: inference.max_restarts = {num_restarts - 1}."
            fleet.lose(server, ServerError(f"{cause}\n{limit}", needs_restart=True), is_silent=True)
            return await process.kill()
        fleet.processes[server] = ProcessState.GONE
        fleet.lose(server, ServerError(str(cause).splitlines()[0]), is_silent=True)
        await process.kill()
        log.debug(f"Restarting {server.url} ({num_restarts} of {config.max_restarts} in a row): {cause}")
        await asyncio.sleep(min(2 ** min(num_restarts - 1, 10) - 1, MAX_BACK_OFF_SECONDS))
        await fleet.changes.until(lambda: not fleet.is_asleep)  # a colocated server needs the device to start
        fleet.processes[server] = ProcessState.STARTING
        server.forget_process(cause)
        await process.start()


@contextmanager
def reserved_port() -> Iterator[int]:
    """A server that asks for it by number can listen on it. Nothing else is given it while that server loads."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


class ServerSupervisor:
    """Starts a server for each place in the placement, keeps them running, and stops them."""

    def __init__(self, config: Config, placement: Placement, teardown: Teardown, log_name: str = "inference") -> None:
        self._log_name = log_name
        self._config, self.placement, self._teardown = config, placement, teardown
        self._processes: list[ServerProcess] = []
        self._watching: list[asyncio.Task[None]] = []
        self._reservations = ExitStack()
        self._ports = [self._reservations.enter_context(reserved_port()) for _ in placement.server_gpus]
        if sys.platform != "linux":  # elsewhere they would keep the servers out too
            self._reservations.close()
        self._urls = [f"http://127.0.0.1:{port}" for port in self._ports]
        # They get a key even on loopback, which other users of this machine and the model's tools can reach.
        self._key = os.environ.get(API_KEY_VARIABLE) or (secrets.token_hex(32) if self._ports else None)
        self._scratch: Path | None = None  # for the weights that they receive, which a killed server would leave
        teardown.push("stopping the servers", self._stop)

    async def start(self) -> None:
        """Returns at once. They answer when their model has loaded."""
        if (
            self._ports
            and self._config.inference.weight_transport == "network"
            and not self._config.inference.weights_dir
        ):
            self._scratch = Path(tempfile.mkdtemp(prefix="tandem-servers-"))
        for index, (port, gpus) in enumerate(zip(self._ports, self.placement.server_gpus, strict=True)):
            config = self._config.model_copy(deep=True)
            config.inference.host, config.inference.port = "127.0.0.1", port
            config.inference.colocate = self.placement.is_colocated
            config.inference.weights_dir = self._scratch or config.inference.weights_dir
            config.trainer.simulate = None
            env = {API_KEY_VARIABLE: self._key or ""}
            if gpus:
                env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            else:
                env |= compact_heap()
            if gpus or not self.placement.ranks:  # otherwise it splits the CPU with the trainer by itself
                env |= fixed_share(len(self._ports) + self.placement.ranks)
            log_path = RunFolder(config.output_dir).log(self._log_name + (f"_{index}" if index else ""))
            await (process := ServerProcess(config, env, log_path)).start()
            self._processes.append(process)
            self._watching.append(self._teardown.spawn(self._require(process)))
            log.info(f"Starting a server; its log is {log_path}")

    async def start_fleet(
        self,
        engine_for: Callable[[str, str | None], Engine],
        urls: list[str] | None = None,
        manage: Manager | None = None,
    ) -> Fleet:
        """Wait for all of our servers, or one of `inference.urls`. `engine_for` gets each one's URL and API key.

        A server that ends before this returns is taken for one that cannot start. Later it is restarted.
        `urls` take the place of the config's.
        """
        urls = (self._config.inference.urls or self._urls) if urls is None else urls
        fleet = Fleet([engine_for(url, self._key) for url in urls], self._config, self._teardown)
        log.info(f"Waiting for {', '.join(server.url for server in fleet.servers) or 'a server'} to answer")
        await fleet.start(wait_for_all=not self._config.inference.urls, manage=manage)
        await self._stop_watching()
        self._watching = [
            self._teardown.spawn(keep_running(fleet, server, process, self._config.inference))
            for server, process in zip(fleet.servers, self._processes, strict=False)  # none are ours, or all
        ]
        self._teardown.push("ending the restarts", self._stop_watching)
        return fleet

    async def _require(self, process: ServerProcess) -> None:
        raise await process.wait()

    async def _stop_watching(self) -> None:
        await cancel_all(self._watching)

    async def _stop(self) -> None:
        await self._stop_watching()
        for process in self._processes:
            await process.kill()
        self._reservations.close()
        if self._scratch:
            await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)


async def start_servers(config: Config, teardown: Teardown) -> ServerSupervisor:
    """Those of a training run. Servers that share the trainer's device are left for the caller to start."""
    placement = (place_servers_alone if config.trainer.simulate else place)(config, visible_gpus())
    supervisor = ServerSupervisor(config, placement, teardown)
    if not placement.is_colocated:
        await supervisor.start()
    return supervisor
