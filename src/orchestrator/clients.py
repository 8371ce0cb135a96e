"""Reaching the trainer and the servers. The orchestrator, the Python API and `tandem eval` all start here."""

from pathlib import Path

from orchestrator.agreement import Agreement
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.http import HttpConnection
from orchestrator.servers.own_servers import OwnServers
from orchestrator.trainer_client import TrainerClient
from orchestrator.trainer_link import TrainerLink
from orchestrator.turns import SharedDevice, Turns
from shared.config import Config
from shared.logs import log
from shared.placement import place, place_servers_alone, visible_gpus
from shared.teardown import Teardown


async def connect(
    config: Config, teardown: Teardown, attempt: str, probe: list[int], state: Path | None = None
) -> tuple[TrainerClient, Fleet]:
    """`probe` is a prompt for comparing the two sides. The servers get no weights yet."""
    placement = place(config, visible_gpus())
    own_servers, link = OwnServers(config, placement, teardown), TrainerLink(config, teardown)
    if not placement.is_colocated:
        await own_servers.start()
    await link.connect()
    if state:
        await link.load_state(state)
    if placement.is_colocated:  # vLLM sizes its KV cache by the memory that it finds free
        await link.place(model=False, optimizer=False)
        await own_servers.start()
    fleet = await _start_fleet(config, own_servers, teardown)
    turns = (SharedDevice if placement.is_colocated else Turns)(link, fleet)
    return TrainerClient(config, link, fleet, turns, Agreement(config, link, fleet, turns, probe), attempt), fleet


async def connect_servers(config: Config, teardown: Teardown) -> Fleet:
    """With no trainer, servers of our own get every GPU and core."""
    own_servers = OwnServers(config, place_servers_alone(config, visible_gpus()), teardown)
    await own_servers.start()
    return await _start_fleet(config, own_servers, teardown)


async def _start_fleet(config: Config, own_servers: OwnServers, teardown: Teardown) -> Fleet:
    fleet = Fleet([HttpConnection(url) for url in config.inference.urls or own_servers.urls], config, teardown)
    log.info(f"Waiting for {', '.join(server.url for server in fleet.servers)} to answer")
    await fleet.start(wait_for_all=not config.inference.urls)
    own_servers.are_all_needed = False
    return fleet
