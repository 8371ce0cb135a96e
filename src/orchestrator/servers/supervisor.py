"""The servers that the orchestrator starts for itself."""

import asyncio
import os
import secrets
import shutil
import socket
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from orchestrator.servers.fleet import Fleet
from orchestrator.servers.restarts import keep_running
from shared.config import Config
from shared.config.cli import API_KEY_VARIABLE
from shared.config.handover import spawn_with_config
from shared.errors import InputError, TandemError, describe_exit
from shared.runtime.cores import fixed_share
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log, tail
from shared.runtime.placement import Placement, place, place_servers_alone, visible_gpus
from shared.runtime.processes import kill
from shared.runtime.teardown import Teardown


@dataclass
class _Process:
    """An `inference` command."""

    config: Config
    env: dict[str, str]
    log_path: Path

    async def start(self) -> None:
        self._process = await spawn_with_config("inference", self.config, self.env, self.log_path)

    async def wait(self) -> TandemError:
        code = await self._process.wait()
        account = f"the server {describe_exit(code)}; see {self.log_path}\n{tail(self.log_path)}"
        return InputError(account) if code == InputError.exit_code else TandemError(account)

    async def kill(self) -> None:
        await kill(self._process)


class ServerSupervisor:
    """Starts a server for each place in the placement, keeps them running, and stops them."""

    def __init__(self, config: Config, placement: Placement, teardown: Teardown, log_name: str = "inference") -> None:
        self._log_name = log_name
        self._config, self.placement, self._teardown = config, placement, teardown
        self._processes: list[_Process] = []
        self._watching: list[asyncio.Task[None]] = []
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in placement.server_gpus]
            self._ports = [probe.getsockname()[1] for probe in probes]
        self.urls = [f"http://127.0.0.1:{port}" for port in self._ports]
        # Every user of this machine can reach loopback, and so can the tools that the model drives.
        self.key = os.environ.get(API_KEY_VARIABLE) or (secrets.token_hex(32) if self._ports else None)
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
            env = {API_KEY_VARIABLE: self.key or ""}
            if gpus:
                env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            if gpus or not self.placement.ranks:  # otherwise it splits the CPU with the trainer by itself
                env |= fixed_share(len(self._ports) + self.placement.ranks)
            log_path = RunFolder(config.output_dir).log(self._log_name + (f"_{index}" if index else ""))
            await (process := _Process(config, env, log_path)).start()
            self._processes.append(process)
            self._watching.append(self._teardown.spawn(self._require(process)))
            log.info(f"Starting a server; its log is {log_path}")

    def keep_running(self, fleet: Fleet) -> None:
        """Call once all have answered. Until then, a server that ends is taken for one that cannot start."""
        self._cancel_watching()
        self._watching = [
            self._teardown.spawn(keep_running(fleet, server, process, self._config.inference))
            for server, process in zip(fleet.servers, self._processes, strict=False)  # none are ours, or all
        ]
        self._teardown.push("ending the restarts", self._stop_watching)

    async def _require(self, process: _Process) -> None:
        raise await process.wait()

    def _cancel_watching(self) -> None:
        for task in self._watching:
            task.cancel()

    async def _stop_watching(self) -> None:
        self._cancel_watching()
        await asyncio.gather(*self._watching, return_exceptions=True)

    async def _stop(self) -> None:
        await self._stop_watching()
        for process in self._processes:
            await process.kill()
        if self._scratch:
            await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)


async def start_servers(config: Config, teardown: Teardown) -> ServerSupervisor:
    """Those of a training run. Servers that share the trainer's device are left for the caller to start."""
    placement = (place_servers_alone if config.trainer.simulate else place)(config, visible_gpus())
    supervisor = ServerSupervisor(config, placement, teardown)
    if not placement.is_colocated:
        await supervisor.start()
    return supervisor
