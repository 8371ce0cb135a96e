"""On-policy distillation: a teacher scores the student's tokens as their group is scored, and the buffer keeps that.

`training/token_advantages.py` later turns the scores into advantages.
"""

import asyncio
from dataclasses import replace
from typing import Self

import numpy as np

from orchestrator.data.tokenizer import Tokenizer
from orchestrator.rollouts.rollout import TEACHER_KL, TEACHER_LOGPROBS, Rollout, TokenSequence
from orchestrator.rollouts.tokens import images_in, sampler_logprobs
from orchestrator.servers.attempts import Attempts
from orchestrator.servers.engine import RequestRefused
from orchestrator.servers.fleet import Fleet
from orchestrator.servers.scoring import served_model, start_scoring_fleet
from orchestrator.servers.server import Server
from shared.config import Config, ModelConfig
from shared.errors import InputError
from shared.modeling.architecture import load_architecture
from shared.modeling.stop_tokens import usual_stop_id
from shared.modeling.tokenizer import load_tokenizer
from shared.rpc.samples import Floats, Ints
from shared.runtime.teardown import Teardown

MIN_LOGPROB = -100.0  # vLLM sends -9999 for a token that the teacher rules out, which would swamp a whole step


class Teacher:
    """The teacher's servers. They are a fleet of their own, so one that fails is set aside or restarted as any is."""

    _fleet: Fleet

    def __init__(self, config: Config, teardown: Teardown) -> None:
        assert config.teacher
        self._config, self._own, self._teardown = config, config.teacher, teardown
        self.tokenizer = Tokenizer(config.model)  # the student's
        self._teachers_stop_for: dict[int, int] = {}  # by the student's
        if self._own.name:
            self._check_tokens(self._own.name)
        if not self._own.urls:
            load_architecture(served_model("teacher", config))  # for its checks

    @classmethod
    async def open(cls, config: Config, teardown: Teardown) -> Self | None:
        """Checked as far as that needs no server."""
        return await asyncio.to_thread(cls, config, teardown) if config.teacher else None

    async def start(self) -> None:
        self._fleet = await start_scoring_fleet("teacher", self._config, self._check_tokens, self._teardown)

    async def score(self, rollouts: list[Rollout], name: str) -> list[Rollout]:
        """A group's rollouts, with the teacher's log-probabilities. `name` is that of their problem."""
        if not (scored := [rollout for rollout in rollouts if rollout.reward is not None]):
            return rollouts
        sequences = [sequence for rollout in scored for sequence in rollout.payload.sequences]
        images = images_in(scored[0].payload)
        attempts = Attempts(f"{name}, at the teacher", self._config.deterministic)
        try:
            lease = await self._fleet.router.lease(len(sequences))
            found = iter(await self._fleet.use_any(lease, lambda on: self._ask(on, sequences, images), attempts))
        except RequestRefused as error:
            return [replace(each, reward=None, failure=each.failure or f"the teacher: {error}") for each in rollouts]
        done = {each: _with_scores(each, [next(found) for _ in each.payload.sequences]) for each in scored}
        return [done.get(rollout, rollout) for rollout in rollouts]

    async def _ask(self, server: Server, sequences: list[TokenSequence], images: tuple[bytes, ...]) -> list[Floats]:
        """For each sequence, the teacher's log-probabilities of its sampled tokens. Equal ones are scored once."""
        room = self._config.model.seq_len - 1
        keys = [self._as_read(each)[: min(room, each.positions.max(initial=1) + 1)].tobytes() for each in sequences]
        prompts = {key: np.frombuffer(key, np.int32).tolist() for key in keys}
        requests = [self.tokenizer.for_server(ids, images) for ids in prompts.values()]
        scores = dict(zip(prompts, await server.score(requests), strict=True))
        found = []
        for sequence, key in zip(sequences, keys, strict=True):
            own, is_scored = (
                sequence.logprobs.copy(),
                sequence.positions < room,
            )  # a token that fills the context is not
            own[is_scored] = scores[key][sequence.positions[is_scored] - 1]
            found.append(own)
        return found

    def _as_read(self, sequence: TokenSequence) -> Ints:
        """The teacher judges whether to stop, not with which token, so it reads its own where the student stopped."""
        ids = sequence.token_ids.copy()
        for own, teachers in self._teachers_stop_for.items():
            ids[sequence.positions[sequence.token_ids[sequence.positions] == own]] = teachers
        return ids

    def _check_tokens(self, name: str) -> None:
        try:
            tokenizer = load_tokenizer(name)
        except (OSError, ValueError) as error:
            key = "teacher.name" if self._own.name else "teacher.urls"
            raise InputError(f"{key}: cannot load the tokenizer of {name}, to compare vocabularies: {error}") from None
        ours, theirs = self.tokenizer.own.get_vocab(), tokenizer.get_vocab()
        if different := [token for token in ours | theirs if ours.get(token) != theirs.get(token)]:
            raise InputError(
                f"teacher: the vocabulary of {name} differs from that of {self._config.model.name} in "
                f"{len(different):,} tokens, such as {min(different)!r}. The teacher scores the student's token ids, "
                "so choose one with the same tokenizer."
            )
        if (stop := usual_stop_id(ModelConfig(name=name), tokenizer)) is None:
            return
        own, eos = usual_stop_id(self._config.model, self.tokenizer.own), self.tokenizer.own.eos_token_id
        ends = {own, eos if eos != tokenizer.eos_token_id else None}  # a base model may declare its template's too
        self._teachers_stop_for = {each: stop for each in ends if each is not None}
        if stop not in (stops := self.tokenizer.stop_token_ids):
            raise InputError(
                f"teacher: {name} ends a reply with {tokenizer.decode([stop])}, and the student only with "
                f"{' or '.join(self.tokenizer.stop_texts)}. It would learn an end that does not stop it. "
                f"Set model.overrides.eos_token_id = {[*stops, stop]}."
            )


def _with_scores(rollout: Rollout, parts: list[Floats]) -> Rollout:
    logprobs = np.concatenate([np.empty(0, np.float32), *parts]).clip(MIN_LOGPROB)
    if not (logprobs < 1e-3).all():
        return replace(rollout, reward=None, failure="the teacher sent missing or invalid log-probabilities")
    kl = float((sampler_logprobs(rollout.payload) - logprobs).sum()) / max(1, len(logprobs))
    payload = replace(rollout.payload, arrays={**rollout.payload.arrays, TEACHER_LOGPROBS: logprobs})
    return replace(rollout, payload=payload, metrics=rollout.metrics | {TEACHER_KL: kl})
