import asyncio

import pytest
from aiohttp import ClientSession


def talk(server, conversation):
    async def main():
        async with ClientSession(server.url) as session:

            async def post(route, **body):
                if route == "/v1/completions":
                    body = {"model": server.config.model.name, "prompt": [0, 5, 6], "ignore_eos": True} | body
                async with session.post(route, json=body) as response:
                    return response.status, await response.json()

            return await conversation(post)

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"prompt": []}, 400),
        ({"prompt": "text"}, 400),
        ({"prompt": [999]}, 400),
        ({"prompt": [5] * 64}, 400),
        ({"max_tokens": 0}, 400),
        ({"min_p": 0.8}, 400),
        ({"stream": True}, 400),
        ({"model": "another"}, 404),
    ],
)
def test_a_request_that_cannot_be_served_as_asked_is_refused(server, body, status):
    answer = talk(server, lambda post: post("/v1/completions", **body))
    assert answer[0] == answer[1]["error"]["code"] == status


def test_n_samples_are_those_of_consecutive_seeds_and_end_at_the_context(server):
    async def conversation(post):
        replies = [await post("/v1/completions", max_tokens=99, **each) for each in ({"n": 2, "seed": 7}, {"seed": 8})]
        return [reply["choices"] for _, reply in replies]

    (first, second), [alone] = talk(server, conversation)
    assert first["token_ids"] != second["token_ids"] == alone["token_ids"]
    assert (len(first["token_ids"]), first["finish_reason"]) == (61, "length")


def test_a_pause_holds_requests_until_the_resume(server):
    async def conversation(post):
        await post("/pause?mode=keep")
        request = asyncio.create_task(post("/v1/completions"))
        done, _ = await asyncio.wait([request], timeout=0.5)
        await post("/resume")
        return bool(done), (await request)[0]

    assert talk(server, conversation) == (False, 200)
