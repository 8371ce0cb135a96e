"""A server's states, and that nothing else changes them."""

import ast
import asyncio
import re
from pathlib import Path

import pytest

import orchestrator
from orchestrator.servers.calls import RateLimiter
from orchestrator.servers.engine import ServerError, Settings
from orchestrator.servers.server import Server, ServerState
from orchestrator.servers.weights import WeightsId, WeightsKind, has_published_weights
from shared.config import Config
from tandem.plan.decoding import Speed
from tandem.plan.engine import ModelledEngine
from tandem.plan.workload import Workload

WEIGHTS = WeightsId("run", 0, 0, kind=WeightsKind.SIMULATED)


async def new_server():
    engine = ModelledEngine("server", Workload([], Speed(1, 1), 0))
    return Server(engine, Settings.of(Config(model={"name": "m"})), RateLimiter(None))


class During:
    """An update that does something in the middle of its load."""

    def __init__(self, action):
        self._action = action

    def needs_pause(self, loader):
        return False

    async def transfer(self, loader):
        pass

    async def load(self, loader, path):
        await self._action()


async def walk(server, visit):
    """Take a server through all of its states, with a health check in the middle of each update."""

    async def check_and_visit():
        await server.check_health()
        await visit(server)

    await visit(server)
    await server.check_health()
    await visit(server)
    for _ in range(2):
        await server.update(WEIGHTS, During(check_and_visit))
        await visit(server)


@pytest.mark.parametrize("state", ServerState)
@pytest.mark.parametrize("is_silent", [False, True])
def test_after_any_fault_a_server_comes_back_only_by_joining(state, is_silent):
    async def fail(server):
        if server.state is state:
            server.mark_down(ServerError("it failed"), is_silent=is_silent)
            if state not in (ServerState.JOINING, ServerState.UPDATING):  # an update must notice by itself
                raise ServerError("it failed")

    async def main():
        async def note():
            seen.append(server.state)

        server = await new_server()
        with pytest.raises(ServerError, match="it failed"):
            await walk(server, fail)
        assert server.weights is None
        assert server.state.is_reachable == (state.is_reachable and not is_silent)
        await server.check_health()
        await note()
        await server.update(WEIGHTS, During(note))

    seen = []
    asyncio.run(main())
    assert seen == [ServerState.WAITING, ServerState.JOINING]


def test_a_server_takes_requests_during_an_update_but_not_while_it_joins():
    async def note(server):
        seen.append(server.state.is_in_service)

    async def main():
        await walk(await new_server(), note)

    seen = []
    asyncio.run(main())
    assert seen == [False] * 3 + [True] * 3


def test_no_other_file_assigns_to_an_attribute_of_a_server():
    names, source = set(vars(asyncio.run(new_server()))), Path(orchestrator.__file__).parents[1]
    written = [
        f"{path.relative_to(source)}: {ast.unparse(node)}"
        for path in source.rglob("*.py")
        if path != source / "orchestrator/servers/server.py"
        if re.search(r"orchestrator\.servers|\bfleet\.", text := path.read_text())  # it can reach a server
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load) and node.attr in names
        if ast.unparse(node.value) != "self"
    ]
    assert not written


def test_a_label_tells_the_history_and_whether_the_published_weights_are_in_place():
    ours = WeightsId("ab12", 2, 7)
    others = [WeightsId("cd34", 2, 7), WeightsId("ab12", 3, 7), WeightsId("ab12", 2, 7, num_loads=1)]
    assert ours.label not in ("default", *(each.label for each in others))
    adapter = WeightsId("ab12", 2, 7, kind=WeightsKind.ADAPTER)
    assert list(map(has_published_weights, ("default", adapter.label, ours.label))) == [True, True, False]
