"""The servers that the orchestrator starts for itself."""

import asyncio
import socket

from shared.cli import CONFIG_VARIABLE
from shared.config import Config
from shared.errors import TandemError, describe_exit
from shared.layout import RunFolder
from shared.logs import log, tail
from shared.processes import kill, spawn
from shared.teardown import Teardown


async def start_servers(config: Config, run: RunFolder, teardown: Teardown) -> list[str]:
    """Returns their URLs at once. They answer when their model has loaded."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    own = config.model_copy(update={"inference": config.inference.model_copy(update={"port": port})})
    log_path = run.log("inference")
    process = await spawn("inference", {CONFIG_VARIABLE: own.model_dump_json()}, log_path)
    log.info(f"Starting a server; its log is {log_path}")

    async def watch() -> None:
        ending = describe_exit(await process.wait())
        raise TandemError(f"the server {ending}. The end of {log_path}:\n{tail(log_path)}")

    async def stop(watching: asyncio.Task[None]) -> None:
        watching.cancel()
        await kill(process)

    watching = teardown.spawn(watch())
    teardown.push("stopping the server", lambda: stop(watching))
    return [f"http://127.0.0.1:{port}"]
