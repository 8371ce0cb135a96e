"""Playing out one rollout: the model replies, and tools or the environment's class answer, until one side ends it.

    prompt_ids | reply 1 | environment | reply 2 | environment | reply 3
                 sampled   no loss       sampled   no loss       sampled

Each request sends the ids so far, so every sampled token is trained in exactly the context that it was sampled in.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

import jinja2

from orchestrator.data.columns import BadRow, Row
from orchestrator.data.inline_images import (
    PLACE,
    EpisodeImages,
    as_text,
    check_limits,
    images_of,
    with_inline_images,
)
from orchestrator.data.messages import Messages, Prompt, as_messages, assistant_message, is_prompt, results_of
from orchestrator.data.problems import Problems
from orchestrator.data.prompt_images import IMAGE_MARK
from orchestrator.data.prompts import Conversation, Prompts
from orchestrator.data.tokenizer import Tokenizer, as_written
from orchestrator.envs.prompt_check import PromptCheck
from orchestrator.envs.replay import RepeatableEpisode
from orchestrator.envs.row_check import checked_batches, map_beside, refuse_too_long
from orchestrator.envs.tools import EpisodeFailed, Toolbox, Tools, load_tools
from orchestrator.formats.chat_format import ChatFormat
from orchestrator.formats.parser import ParsedReply
from orchestrator.rewards.arguments import arguments_for, require_columns
from orchestrator.rewards.styles import text_style_of
from orchestrator.rollouts.generation import Completion, Sampling, seed_for
from orchestrator.rollouts.rollout import TOOL_CALLS, TOOL_ERRORS, Rollout, TokenSequence
from orchestrator.rollouts.tokens import TokenPayload
from orchestrator.rollouts.turns import turn_arrays
from orchestrator.servers.engine import Generator
from orchestrator.servers.routing import play_episodes
from orchestrator.training.logprob_check import TokenProbe
from orchestrator.workers.failures import FLOOR, Triage, is_declined
from orchestrator.workers.pool import Method, WorkerPool, WorkerPools
from orchestrator.workers.results import Result, as_number
from shared.config import Config, EnvConfig
from shared.errors import InputError
from shared.runtime.logs import encodable

_FOR_RESET, _FOR_STEP = ("prompt", "seed"), ("reply", "final_text", "messages", "finish_reason")
_ANY_PROMPT = "Hello, this is a test."


@dataclass(eq=False)
class Episode:
    """A rollout in the making, with the conversation that its rewards see."""

    prompt: Prompt
    opening: Conversation
    prompt_text: str  # the opening, after the chat template
    sequence: TokenSequence
    turns: Messages = field(default_factory=list)  # all that came after the opening
    later_images: tuple[bytes, ...] = ()  # those of the turns
    completion_text: str = ""
    parsed: ParsedReply = field(default_factory=ParsedReply)  # the last reply
    finish_reason: str = ""
    failure: str | None = None
    cause: Result = field(default_factory=Result)  # the call that failed, or else a tool's method that raised
    turn_of_cause: int = 0  # of such a method, from 1
    failure_reward: float | None = None  # if its replies caused the failure
    num_turns: int = 0
    turn_spans: tuple[tuple[int, int], ...] = ()  # of each reply, among all the sampled tokens
    turn_rewards: tuple[float, ...] = ()  # that the environment gave for each
    reward_parts: dict[str, float] = field(default_factory=dict)  # from the environment's steps
    metrics: dict[str, float] = field(default_factory=dict)

    @classmethod
    def blank(cls) -> Self:
        return cls("", Conversation([]), "", TokenSequence.of_prompt([]))

    @property
    def images(self) -> tuple[bytes, ...]:
        return self.opening.images + self.later_images

    @property
    def num_ordered_turns(self) -> int:
        return self.num_turns

    @property
    def last_reply(self) -> str:
        return str(next(each["content"] for each in reversed(self.turns) if each["role"] == "assistant"))

    @property
    def final_text(self) -> str:
        """The last reply without its reasoning, its tool calls and its format's markers."""
        return self.parsed.content.strip()

    @property
    def messages(self) -> Messages:
        """The whole conversation. A prefill and the reply that continues it are one message."""
        opening = self.opening.messages
        if not (self.opening.is_prefilled and self.turns):
            return opening + self.turns
        first = self.turns[0] | {"content": opening[-1]["content"] + self.turns[0]["content"]}
        return [*opening[:-1], first, *self.turns[1:]]

    def add_reply(self, reply: Completion, parsed: ParsedReply) -> None:
        self.turns.append(assistant_message(reply.text, parsed.calls))
        self.parsed = parsed
        self.finish_reason = reply.finish_reason
        self.failure = reply.failure
        self.num_turns += 1
        if not reply.failure:
            self.completion_text += reply.text
            start = len(self.sequence.positions)
            self.sequence = self.sequence.with_sampled(reply.ids, reply.logprobs, reply.choices)
            self.turn_spans += ((start, start + reply.size),)
            self.turn_rewards += (0.0,)

    def reward_last_turn(self, reward: float) -> None:
        self.reward_parts["environment"] += reward
        self.turn_rewards = (*self.turn_rewards[:-1], reward)

    def add_answer(self, messages: Messages, text: str, ids: list[int]) -> None:
        self.turns += map(as_text, messages)
        self.later_images += images_of(messages)
        self.completion_text += text
        self.sequence = self.sequence.with_context(ids)

    def to_rollout(self) -> Rollout:
        """Not scored yet."""
        arrays = turn_arrays(self.turn_spans, self.turn_rewards)
        return Rollout(
            TokenPayload(self.prompt_text, self.completion_text, (self.sequence,), arrays).with_images([self.images]),
            self.finish_reason,
            reward=self.failure_reward,
            failure=self.failure,
            reward_parts=self.reward_parts,
            metrics=self.metrics,
            num_turns=self.num_turns,
        )


E = TypeVar("E", bound=Episode)


def episode_triage(name: str, workers: WorkerPools, *, expects_errors: bool = False) -> Triage:
    def score_of(episode: Episode) -> float | None:
        return None if episode.failure else sum(episode.reward_parts.values())

    return Triage.of(name, workers, runs_episodes=True, score_of=score_of, expects_errors=expects_errors)


async def play_with_triage(
    triage: Triage, play: Callable[[Generator], Awaitable[E]], server: Generator, failure_reward: float = FLOOR
) -> E:
    """An episode that fails by its replies gets that reward. One that fails before any reply gets none."""

    async def attempt(server: Generator) -> Result:
        episode = await play(server)
        failure = None if is_declined(episode.failure) else episode.failure
        return replace(episode.cause, value=episode, failure=failure, seconds=episode.num_turns)

    result = await triage.run(RepeatableEpisode(attempt, server))
    episode: E = result.value
    if result.failure and episode.num_turns:
        episode.failure_reward = failure_reward
    return episode


@dataclass(frozen=True)
class EpisodeRunner:
    """Plays the episodes of one environment against a server."""

    config: EnvConfig
    prompts: Prompts
    chat: ChatFormat
    tools: Tools | None
    environment: WorkerPool | None  # the user's class
    room: AbstractAsyncContextManager[Any]  # for one more open episode
    triage: Triage
    method_triage: Triage  # of the errors in a class of tools, which the model gets as text

    style_of = staticmethod(text_style_of)

    @classmethod
    async def open(cls, tokenizer: Tokenizer, config: EnvConfig, workers: WorkerPools) -> Self:
        prompts, chat = Prompts(config), ChatFormat(tokenizer, config.use_chat_template, config.chat_template_args)
        if config.chat_template_args and not chat.has_template:
            raise InputError(f"env {config.name}: chat_template_args is set, but no chat template is in use")
        functions = await load_tools(config, workers)
        try:
            tools = await asyncio.to_thread(Tools, functions, chat, config, workers) if functions else None
        except jinja2.TemplateError as error:
            raise InputError(f"env {config.name}: the chat template refuses its tools: {error}") from None
        users_class = await workers.load(config.environment, "environment", config) if config.environment else None
        triage = episode_triage(f"the environment {config.name}", workers)
        method_triage = Triage.of(
            f"the tools of {config.name}", workers, runs_episodes=True, expects_errors=True, score_of=_num_good_calls
        )
        room = workers.room_for_episodes(config)
        return cls(config, prompts, chat, tools, users_class, room, triage, method_triage)

    @property
    def is_multi_turn(self) -> bool:
        return bool(self.tools or self.environment)

    def check_rows(self, problems: Problems, check_rewards: Callable[[Row], None]) -> None:
        def check(row: Row) -> Conversation | None:
            conversation = self.opening(row, prompt) if (prompt := self.prompt_of(row)) else None
            if conversation:
                self.refuse_unused_images(row, conversation)
            if self.environment:
                for method, supplied in (("reset", _FOR_RESET), ("step", _FOR_STEP)):
                    require_columns(f"`{method}`", self.environment.signatures[method], row, self.config, supplied)
            if self.tools:
                self.tools.check(row)
            check_rewards(row)
            return conversation

        def to_measure(row: Row) -> str | int | None:
            """Its prompt's text, or with images its length."""
            if not (opening := prompt_check.unless_sure_to_fit(row)):
                return None
            return len(self._begin("", opening).sequence) if opening.images else self.chat.render(opening)

        def too_long_in(batch: dict[int, str | int]) -> dict[int, int]:
            texts = {number: text for number, text in batch.items() if isinstance(text, str)}
            encoded = zip(texts, self.chat.encode(list(texts.values())) if texts else [], strict=True)
            lengths = batch | {number: len(ids) for number, ids in encoded}
            return {row: each for row, each in lengths.items() if isinstance(each, int) and each > max_len}

        model, prompt_check = self.chat.tokenizer.model, PromptCheck(self.prompts, self.chat, check)
        max_len = model.max_prompt_len
        batches = checked_batches(problems, self.config, to_measure, prompt_check.passes_unread)
        measured = map_beside(too_long_in, batches)
        too_long = {row: length for lengths in measured for row, length in lengths.items()}
        reply = f"a reply of {room} tokens" if (room := model.seq_len - max_len) > 1 else "a reply"
        fault = f"model.seq_len = {model.seq_len} leaves no room for {reply} to {len(too_long)} of the prompts"
        refuse_too_long(self.config, too_long, fault)

    def refuse_unused_images(self, row: Row, conversation: Conversation) -> None:
        if self.chat.tokenizer.takes_images:
            self.prompts.refuse_unused_images(row, conversation)

    def probe(self, row: Row, config: Config) -> TokenProbe:
        opening = self.opening(row, self.prompt_of(row) or _ANY_PROMPT)
        if opening.images:  # a probe is cut short, and only the language model's weights change
            opening = Conversation(as_messages(_ANY_PROMPT))
        return TokenProbe(config, self._begin("", opening).sequence.token_ids.tolist())

    async def generate(self, row: Row, server: Generator, sampling: Sampling) -> list[Episode]:
        if self.is_multi_turn:
            return await play_episodes(self.play(row, server, sampling, index) for index in sampling.places)
        try:
            first = await self._begin_off_the_loop(row, self.prompts.of(row))
        except BadRow as error:  # its image has gone since the start
            return [replace(Episode.blank(), failure=f"the row {error}") for _ in range(sampling.n)]
        episodes = [replace(first, turns=[]) for _ in range(sampling.n)]
        await self.reply(episodes, server, replace(sampling, seed=sampling.seed + sampling.first))
        return episodes

    def opening(self, row: Row, prompt: Prompt) -> Conversation:
        conversation = self.prompts.conversation(row, prompt)
        return self.tools.introduce(conversation) if self.tools else conversation

    def begin(self, row: Row, prompt: Prompt) -> Episode:
        return self._begin(prompt, self.opening(row, prompt))

    def _begin(self, prompt: Prompt, opening: Conversation) -> Episode:
        text = encodable(self.chat.render(opening))
        ids = self.chat.tokenizer.with_images(self.chat.encode([text])[0], opening.images)
        return Episode(prompt, opening, as_written(text), TokenSequence.of_prompt(ids))

    async def _begin_off_the_loop(self, row: Row, prompt: Prompt) -> Episode:
        """Reading and decoding an image takes a while."""
        if self.chat.tokenizer.takes_images:
            return await asyncio.to_thread(self.begin, row, prompt)
        return self.begin(row, prompt)

    async def reply(self, episodes: list[Episode], server: Generator, sampling: Sampling) -> None:
        """One request for episodes that are the same so far."""
        ids = episodes[0].sequence.token_ids.tolist()
        max_tokens = min(sampling.max_tokens, self._seq_len - len(ids))
        stop, num_routed = self.chat.tokenizer.stop_token_ids, episodes[0].sequence.num_routed
        replies = await server.generate(
            self.chat.tokenizer.for_server(ids, episodes[0].images),
            replace(sampling, n=len(episodes), max_tokens=max_tokens, stop_token_ids=stop, num_routed=num_routed),
        )
        context = self.chat.context_of(ids, "" if episodes[0].turns else episodes[0].opening.prefill)
        for episode, reply in zip(episodes, replies, strict=True):
            tools = self.tools.schemas if self.tools and reply.finish_reason == "stop" else None
            episode.add_reply(reply, self.chat.parse(reply.text, context, tools))

    async def play(self, row: Row, server: Generator, sampling: Sampling, index: int) -> Episode:
        """With the cause of any failure found. A method cannot be called again alone, so its whole episode is."""
        play = partial(play_with_triage, self.triage, partial(self._play_once, row, sampling, index))

        async def attempt(server: Generator) -> Result:
            episode = await play(server)
            if episode.cause.failure and not episode.failure:
                return replace(episode.cause, value=episode, seconds=episode.turn_of_cause)
            return Result(episode, seconds=episode.num_turns)

        if not (self.tools and self.tools.has_classes):
            return await play(server)
        episode: Episode = (await self.method_triage.run(RepeatableEpisode(attempt, server))).value
        return episode

    async def _play_once(self, row: Row, sampling: Sampling, index: int, server: Generator) -> Episode:
        """The group's `index`-th episode. Every `reset` of a group gets the same seed, to pose the same problem."""
        episode = Episode.blank()
        try:
            async with self.room, AsyncExitStack() as stack:
                seed = sampling.seed % 2**32
                call = await stack.enter_async_context(self.environment.episode()) if self.environment else None
                box = await stack.enter_async_context(self.tools.episode(row, seed)) if self.tools else Toolbox()
                episode = await self._begin_off_the_loop(row, await self._reset(call, row, seed))
                self.chat.check(episode.opening)
                episode.reward_parts = {"environment": 0.0} if call else {}
                if len(episode.sequence) >= self._seq_len:
                    raise EpisodeFailed(f"`reset` gave a prompt that fills model.seq_len = {self._seq_len}")
                for turn in range(self.config.max_turns):
                    await self.reply([episode], server, replace(sampling, seed=seed_for(sampling.seed, index, turn)))
                    if episode.failure or not await self._answer(episode, call, box, row):
                        break
                episode.reward_parts |= await box.rewards()
                episode.metrics = {TOOL_CALLS: box.num_calls, TOOL_ERRORS: box.num_errors} if self.tools else {}
        except BadRow as error:
            episode.failure = f"the episode {error}"
        except EpisodeFailed as error:
            episode.failure, episode.cause = str(error)[:1000], error.cause
        except (InputError, jinja2.TemplateError) as error:
            episode.failure = str(error)[:1000]
        return episode

    async def _reset(self, call: Method | None, row: Row, seed: int) -> Prompt:
        prompt = self.prompt_of(row)
        if call:
            opened = await self._call(call, "reset", row, {"seed": seed} | ({"prompt": prompt} if prompt else {}))
            prompt = prompt if opened is None else opened
        if not is_prompt(prompt):
            raise EpisodeFailed(f"`reset` returned {prompt!r:.60}, not a prompt")
        assert prompt is not None
        return prompt if isinstance(prompt, str) else as_messages(prompt)

    def prompt_of(self, row: Row) -> Prompt | None:
        """A class that writes its own prompts needs none in the data."""
        writes_own = self.environment and "prompt" not in self.environment.signatures["reset"].required
        return None if writes_own and not self.prompts.is_in(row) else self.prompts.of(row)

    async def _answer(self, episode: Episode, call: Method | None, box: Toolbox, row: Row) -> bool:
        """Answer the last reply. Returns whether the model gets another turn."""
        token_ids = episode.sequence.token_ids
        is_truncated, calls = episode.finish_reason != "stop", episode.parsed.calls
        answers = [] if calls or not call else await self._step(episode, call, row)
        if not (calls or answers) or is_truncated:
            return False
        if episode.num_turns == self.config.max_turns:
            episode.finish_reason = "max_turns"
            return False
        if calls:
            answers = results_of(episode.turns[-1], await box.run(calls))
            if any(isinstance(each["content"], list) for each in answers):
                answers = await self._with_images_decoded(episode, answers)
            if not episode.cause.failure:
                episode.cause, episode.turn_of_cause = box.method_error, episode.num_turns
        text, ids = self.chat.extend(episode.opening, episode.turns[-1], int(token_ids[-1]), answers)
        ids = self.chat.tokenizer.with_images(ids, images_of(answers))
        if len(token_ids) + len(ids) >= self._seq_len:
            episode.finish_reason = "length"
            return False
        episode.add_answer(answers, as_written(text).replace(PLACE, IMAGE_MARK), ids)
        return True

    async def _with_images_decoded(self, episode: Episode, results: Messages) -> Messages:
        """Raises BadRow if the model cannot be shown them."""
        self.chat.require_sight()
        tokenizer = self.chat.tokenizer
        results = await EpisodeImages(tokenizer.check_image).normalize(with_inline_images(results))
        check_limits(episode.images + images_of(results))
        if not tokenizer.can_add_images(episode.sequence.token_ids.tolist(), episode.images):
            raise BadRow("has a tool's image after the model has written its own token for images")
        return results

    async def _step(self, episode: Episode, call: Method, row: Row) -> Messages:
        values = (episode.last_reply, episode.final_text, episode.messages, episode.finish_reason)
        match await self._call(call, "step", row, dict(zip(_FOR_STEP, values, strict=True))):
            case [answer, reward] if answer is None or answer == "" or is_prompt(answer):
                if (number := as_number(Result(reward))).failure:
                    raise EpisodeFailed(f"`step` {number.failure} as its reward")
                episode.reward_last_turn(number.value)
                if answer is None:
                    return []
                return [{"role": "user", "content": answer}] if isinstance(answer, str) else as_messages(answer)
            case other:
                raise EpisodeFailed(f"`step` returned {other!r:.60}, not (the next message or None, a reward)")

    async def _call(self, call: Method, method: str, row: Row, supplied: dict[str, Any]) -> Any:
        assert self.environment
        result = await call(method, arguments_for(self.environment.signatures[method], row, self.config, supplied))
        if result.failure:
            raise EpisodeFailed(f"`{method}` {result.failure}", result)
        return result.value

    @property
    def _seq_len(self) -> int:
        return self.chat.tokenizer.model.seq_len


def _num_good_calls(episode: Episode) -> float | None:
    """None if it has none, since it then says nothing about the tools."""
    return episode.metrics.get(TOOL_CALLS, 0) - episode.metrics.get(TOOL_ERRORS, 0) or None
