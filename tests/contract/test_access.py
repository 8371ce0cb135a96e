"""Who may use a server: only a client with its key, and only one run at a time."""

import asyncio
import json
import re

import httpx2
import pytest

from shared.errors import TandemError
from tests.contract.conftest import KEY, LONG
from tests.support.threads import urls_flag, wait_until

pytestmark = pytest.mark.slow

OUR_ROUTES = "/v1/completions /v1/models /pause /resume /sleep /collective_rpc /update_weight_version /metrics"


@pytest.fixture
def client():
    with httpx2.Client(trust_env=False, timeout=60) as client:
        yield client


def test_every_route_but_the_health_check_wants_the_key(server, client, model):
    with_key = {"Authorization": f"Bearer {KEY}"}
    urls, routes = {server.url}, {*OUR_ROUTES.split(), "/tandem/weights", "/health/x", "/no-such-route"}
    if (listing := client.get(f"{server.url}/openapi.json", headers=with_key)).status_code == 200:  # vLLM
        routes |= {"/openapi.json", *listing.json()["paths"]} - {"/health"}
        commands = " ".join(word for process in server.command.family() for word in process.cmdline())
        urls |= {f"http://127.0.0.1:{port}" for port in re.findall(r"--port=(\d+)", commands)}
        assert len(urls) == 2 and len(routes) > 20
    for url in urls:
        for headers in ({}, {"Authorization": f"Bearer {KEY[:-1]}"}):
            codes = {
                client.request(verb, url + route, headers=headers).status_code
                for route in routes
                for verb in ("GET", "POST")
            }
            assert codes == {401}
        assert client.get(f"{url}/health").status_code == 200
        assert client.get(f"{url}/is_paused", headers=with_key).json() == {"is_paused": False}
    if len(urls) == 2:
        body = {"model": str(model), "prompt": [3], "max_tokens": 3, "ignore_eos": True, "stream": True}
        streamed = client.post(f"{server.url}/v1/completions", json=body, headers=with_key)
        *events, last = re.findall(r"data: (.*)", streamed.text)
        assert last == "[DONE]" and json.loads(events[-1])["choices"][0]["finish_reason"] == "length"
    assert KEY not in server.command.output


def test_a_second_run_is_refused_and_the_first_goes_on(project, server, train, command, model):
    async def evaluate_beside(teardown):
        await asyncio.to_thread(wait_until, project.steps)
        args = ["eval", *project.args(f"{LONG} {urls_flag(server)}"), "--weights", str(model)]
        others.append(command("tandem", args=args))
        await asyncio.to_thread(others[0].wait)
        num_steps = len(project.steps())
        await asyncio.to_thread(wait_until, lambda: len(project.steps()) > num_steps + 1)
        teardown.fail(TandemError("enough"))

    others, flags = [], "--buffer.max-staleness 0 --trainer.optim.lr 0.01 --inference.max-requests-per-second 4"
    with pytest.raises(TandemError, match="enough"):
        train(f"{LONG} {flags} --max-steps 9999 --eval.env [] --ckpt.interval 9999", evaluate_beside)
    assert others[0].wait() == 2 and f"{server.url} is in use by another run" in others[0].output
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-3
