"""Evaluation beside training, on two real servers."""

import asyncio

import pytest
from aiohttp import web

from tests.support.threads import urls_flag

pytestmark = pytest.mark.slow


def is_evaluation(request, body):
    return request.path == "/v1/completions" and body["temperature"] == 0


@pytest.mark.parametrize("flags", ["", "--model.lora", "--inference.weight-transport network"])
def test_training_goes_on_during_an_evaluation_which_scores_the_version_that_it_names(
    project, start_server, train, flags
):
    def slow_at_step_3(index):
        async def hook(request, body, handler):
            if is_evaluation(request, body):
                began_at = servers[index].server.label
                while began_at.endswith("-v3") and len(project.steps()) < 6:
                    await asyncio.sleep(0.05)
                response = await handler(request)
                versions.append((began_at.rpartition("-")[2], servers[index].server.label.rpartition("-")[2]))
                return response
            return await handler(request)

        return hook

    versions = []
    servers = [start_server(slow_at_step_3(index), flags) for index in range(2)]
    train(f"{urls_flag(*servers)} {flags} --max-steps 8 --eval.interval 3")

    assert versions == [(f"v{step}", f"v{step}") for step in (0, 3, 6, 8) for _ in range(4)]
    assert [(line["step"], line["eval/version"]) for line in project.evals()] == [(0, 0), (3, 3), (6, 6), (8, 8)]
    assert all(server.server.label.endswith("-v8") for server in servers)


def test_when_the_held_server_fails_a_later_step_is_evaluated_in_its_place(project, start_server, train, caplog):
    def hook_for(index):
        async def hook(request, body, handler):
            if is_evaluation(request, body) and servers[index].server.label.endswith("-v3"):
                while len(project.steps()) < 4:
                    await asyncio.sleep(0.05)
                return web.Response(status=404)
            return await handler(request)

        return hook

    servers = [start_server(hook_for(index)) for index in range(2)]
    train(f"{urls_flag(*servers)} --max-steps 6 --eval.interval 3")

    steps = [line["step"] for line in project.evals()]
    assert "evaluating step 3 failed" in caplog.text and steps in ([0, 4, 6], [0, 5, 6], [0, 6])
    assert not any(line["eval/letters/failed"] for line in project.evals())
