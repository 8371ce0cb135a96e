"""The engine of a teacher, which scores tokens and whose weights never change."""

import asyncio
from collections.abc import Callable
from typing import Any, ClassVar

from orchestrator.rollouts.generation import Sampling
from orchestrator.servers.completions import read_scores, request_body
from orchestrator.servers.vllm import VllmEngine
from orchestrator.servers.weights import UNTOUCHED_LABEL
from shared.config import Config


class TeacherEngine(VllmEngine):
    """Its prompt is a list of token sequences, or one with images, and its replies hold their log-probabilities.

    It uses none of vLLM's development routes, so a plain `vllm serve` will do, and other runs can share it.
    """

    _any_prompt: ClassVar[Any] = [[3, 3]]

    def __init__(
        self, url: str, config: Config, check_vocabulary: Callable[[str], None], key: str | None = None
    ) -> None:
        super().__init__(url, config, key)
        self._check_vocabulary = check_vocabulary

    async def _request(self, model: str, prompt: Any, sampling: Sampling, cache_salt: str) -> list[Any]:
        raw = await self._post(request_body(model, prompt, sampling, cache_salt, prompt_logprobs=0))
        return read_scores(raw, prompt, self.url)

    async def check_settings(self, *, will_reload: bool) -> None:
        assert self._config.teacher
        card = await self._find_model(name := self._config.teacher.name, "teacher.urls")
        if not name:
            await asyncio.to_thread(self._check_vocabulary, str(card.get("root") or card["id"]))
        if self._config.deterministic:
            await self._require_batch_invariance()

    async def read_label(self, timeout: float) -> str:
        return UNTOUCHED_LABEL

    async def is_sleeping(self) -> bool:
        return False

    async def resume(self) -> None:
        pass
