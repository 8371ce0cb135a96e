"""Scoring given tokens on the servers of a fixed model."""

import asyncio

import numpy as np

from orchestrator.rollouts.generation import ImagePrompt
from orchestrator.servers.scoring import ScoringEngine, start_scoring_fleet
from shared.runtime.teardown import Teardown
from tests.support.models import load_reference, reference_logprobs


def score(project, server, prompts):
    async def main():
        async with Teardown() as teardown:
            config = project.config(f'--teacher.urls ["{server.url}"]')
            fleet = await start_scoring_fleet("teacher", config, lambda name: None, teardown)
            return await fleet.servers[0].score(prompts)

    return asyncio.run(main())


def test_token_prompts_are_scored_in_one_request(project, server):
    prompts, model = [[5, 6, 7, 8], [9, 5]], load_reference(server.config.model.name)
    for ids, found in zip(prompts, score(project, server, prompts), strict=True):
        np.testing.assert_allclose(found, reference_logprobs(model, ids[:1], ids[1:]).detach(), atol=1e-4)
    assert len(server.bodies("/v1/completions")) == 1


def test_each_prompt_with_images_has_its_own_request_and_the_order_is_kept(project, server, monkeypatch):
    async def echo(self, prompts, *, cache_salt):
        requests.append(prompts)
        return [prompts.token_ids] if isinstance(prompts, ImagePrompt) else prompts

    requests, (first, second) = [], (ImagePrompt([token], [token], ()) for token in (2, 4))
    monkeypatch.setattr(ScoringEngine, "score", echo)
    assert score(project, server, [[1], first, [3], second]) == [[1], [2], [3], [4]]
    assert requests == [first, second, [[1], [3]]]
