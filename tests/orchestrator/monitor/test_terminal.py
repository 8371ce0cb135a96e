import asyncio
import io

import pytest
from aiohttp import web
from rich.console import Console

from tests.support.threads import urls_flag


@pytest.mark.slow
def test_the_live_view_tells_who_waits_and_shows_a_servers_words_as_text(
    project, start_server, server, train, monkeypatch
):
    screen = io.StringIO()
    monkeypatch.setattr(
        "orchestrator.run.Console",
        lambda: Console(file=screen, force_terminal=True, force_interactive=True, width=200, color_system=None),
    )
    monkeypatch.setattr("orchestrator.monitor.terminal.REFRESH_SECONDS", 0.02)

    async def broken(request, body, handler):
        return web.Response(status=500, text="[red]dead[/bold]\x1b]0;title\x07")

    async def hold_until_shown(request, body, handler):
        while body and body.get("n", 1) > 1 and "the trainer waits for the servers" not in screen.getvalue():
            await asyncio.sleep(0.01)
        return await handler(request)

    server.hook = hold_until_shown
    train(urls_flag(server, start_server(broken)))
    last = screen.getvalue().rpartition("Step")[2]
    assert "4/4" in last and "0:00:00 left" in last and f"{project.steps()[-1]['reward/mean']:.3f}" in last
    assert f"at step 4: letters {project.evals()[-1]['eval/letters/reward']:.3f}" in last and "bound 1" in last
    assert "Evaluation" in last and "joining: " in last
    assert f"{server.url}  version 4, idle" in last and "500: [red]dead[/bold]\\x1b]0;title\\x07" in last

    screen.truncate(0)
    server.hook = None
    train("--ckpt.resume-step latest --max-steps 5")
    assert "at step 4: letters" in screen.getvalue().split("Now")[0]
