"""The servers that the orchestrator starts for itself."""

import asyncio
import shutil
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from shared.config import Config
from shared.config.cli import CONFIG_VARIABLE
from shared.errors import InputError, TandemError, describe_exit
from shared.runtime.cores import fixed_share
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log, tail
from shared.runtime.placement import Placement
from shared.runtime.processes import kill, spawn
from shared.runtime.teardown import Teardown


class ServerSupervisor:
    """Starts a server for each place in the placement, watches them, and stops them."""

    def __init__(self, config: Config, placement: Placement, teardown: Teardown) -> None:
        self.are_all_needed = True  # until they have started; after that, the run goes on while one is left
        self._config, self._placement, self._teardown = config, placement, teardown
        self._watching: dict[asyncio.subprocess.Process, asyncio.Task[None]] = {}
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in placement.server_gpus]
            self._ports = [probe.getsockname()[1] for probe in probes]
        self.urls = [f"http://127.0.0.1:{port}" for port in self._ports]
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
        for index, (port, gpus) in enumerate(zip(self._ports, self._placement.server_gpus, strict=True)):
            config = self._config.model_copy(deep=True)
            config.inference.host, config.inference.port = "127.0.0.1", port
            config.inference.colocate = self._placement.is_colocated
            config.inference.weights_dir = self._scratch or config.inference.weights_dir
            config.trainer.simulate = None
            env = {CONFIG_VARIABLE: config.for_child(), "VLLM_API_KEY": ""}  # only our own key counts
            if gpus:
                env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            if gpus or not self._placement.ranks:  # otherwise it splits the CPU with the trainer by itself
                env |= fixed_share(len(self._ports) + self._placement.ranks)
            log_path = RunFolder(config.output_dir).log(f"inference_{index}" if index else "inference")
            process = await spawn("inference", env, log_path)
            self._watching[process] = self._teardown.spawn(self._watch(process, log_path))
            log.info(f"Starting a server; its log is {log_path}")

    async def _watch(self, process: asyncio.subprocess.Process, log_path: Path) -> None:
        code = await process.wait()
        await kill(process)  # and whatever it left running
        account = f"the server {describe_exit(code)}. The end of {log_path}:\n{tail(log_path)}"
        if self.are_all_needed or all(each.returncode is not None for each in self._watching):
            raise InputError(account) if code == InputError.exit_code else TandemError(account)
        log.warning(account)

    async def _stop(self) -> None:
        for process, watching in self._watching.items():
            watching.cancel()
            await kill(process)
        if self._scratch:
            await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)
