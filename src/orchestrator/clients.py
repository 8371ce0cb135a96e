"""Reaching the trainer and the servers. The orchestrator, the Python API and `tandem eval` all start here."""

from pathlib import Path

from orchestrator.servers.fleet import Fleet
from orchestrator.servers.supervisor import ServerSupervisor
from orchestrator.servers.vllm import HttpConnection
from orchestrator.training.client import TrainerClient
from orchestrator.training.colocation import SharedDevice, Turns
from orchestrator.training.connection import TrainerConnection
from orchestrator.training.logprob_check import LogprobCheck
from shared.config import Config
from shared.runtime.logs import log
from shared.runtime.placement import place, place_servers_alone, visible_gpus
from shared.runtime.teardown import Teardown


async def connect(
    config: Config, teardown: Teardown, attempt: str, probe: list[int], state: Path | None = None
) -> tuple[TrainerClient, Fleet]:
    """`probe` is a prompt for comparing the two sides. The servers get no weights yet."""
    placement = place(config, visible_gpus())
    supervisor, link = ServerSupervisor(config, placement, teardown), TrainerConnection(config, teardown)
    if not placement.is_colocated:
        await supervisor.start()
    await link.connect()
    if state:
        await link.load_state(state)
    if placement.is_colocated:  # vLLM sizes its KV cache by the memory that it finds free
        await link.place(model=False, optimizer=False)
        await supervisor.start()
    fleet = await _start_fleet(config, supervisor, teardown)
    turns = (SharedDevice if placement.is_colocated else Turns)(link, fleet)
    return TrainerClient(config, link, fleet, turns, LogprobCheck(config, link, fleet, turns, probe), attempt), fleet


async def connect_servers(config: Config, teardown: Teardown) -> Fleet:
    """With no trainer, servers of our own get every GPU and core."""
    supervisor = ServerSupervisor(config, place_servers_alone(config, visible_gpus()), teardown)
    await supervisor.start()
    return await _start_fleet(config, supervisor, teardown)


async def _start_fleet(config: Config, supervisor: ServerSupervisor, teardown: Teardown) -> Fleet:
    fleet = Fleet([HttpConnection(url) for url in config.inference.urls or supervisor.urls], config, teardown)
    log.info(f"Waiting for {', '.join(server.url for server in fleet.servers)} to answer")
    await fleet.start(wait_for_all=not config.inference.urls)
    supervisor.are_all_needed = False
    return fleet
