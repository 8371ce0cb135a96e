import asyncio

import peft
import pytest
import torch
from aiohttp import ClientSession

from tests.support.models import load_reference, reference_logprobs


def talk(server, conversation):
    async def main():
        async with ClientSession(server.url) as session:

            async def post(route, **body):
                if route == "/v1/completions":
                    body = {"model": server.config.model.name, "prompt": [0, 5, 6], "ignore_eos": True} | body
                async with session.post(route, json=body) as response:
                    return response.status, await (response.json() if "lora" not in route else response.text())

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


def test_a_name_that_is_loaded_again_uses_nothing_cached_from_its_former_adapter(server, tmp_path):
    settings = peft.LoraConfig(target_modules="all-linear", lora_alpha=32, init_lora_weights=False)
    for folder in ("former", "latter"):
        model = peft.get_peft_model(load_reference(server.config.model.name), settings)
        model.save_pretrained(tmp_path / folder)

    async def conversation(post):
        for folder in ("former", "latter"):
            await post("/v1/load_lora_adapter", lora_name="same", lora_path=str(tmp_path / folder))
            _, reply = await post("/v1/completions", model="same")
            await post("/v1/unload_lora_adapter", lora_name="same")
        return reply["choices"][0]

    reply = talk(server, conversation)
    expected = reference_logprobs(model, [0, 5, 6], reply["token_ids"], 1.0)
    torch.testing.assert_close(torch.tensor(reply["logprobs"]["token_logprobs"]), expected, atol=1e-3, rtol=0)
