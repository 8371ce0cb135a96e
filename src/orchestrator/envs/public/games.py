"""TextArena's games for one player, as an environment class."""

import difflib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import textarena
from textarena.envs.registration import ENV_REGISTRY


def make_rows(game: str, size: int, seed: int, settings: dict[str, Any], split: str) -> list[dict[str, Any]]:
    if game not in ENV_REGISTRY:
        raise ValueError(
            f"there is no such game. The nearest are {difflib.get_close_matches(game, ENV_REGISTRY, 3, 0)}"
        )
    env = textarena.make(game, **settings)
    try:
        env.reset(num_players=1, seed=seed)
    except (AssertionError, ValueError) as error:
        raise ValueError(f"it does not start for one player ({error}). An `agent` can play all its sides.") from None
    return [{"game": game, "settings": settings, "game_seed": seed + index} for index in range(size)]


class TextArenaGame:
    """The model gets what the game has said since its last move, and the game's reward at the end."""

    def reset(self, game: str, settings: dict[str, Any], game_seed: int) -> str:
        self._random = random.Random(game_seed).getstate()
        with self._own_randomness():
            self._env = self._bare = textarena.make(game, **settings)
            self._env.reset(num_players=1, seed=game_seed)
        while isinstance(self._bare, textarena.Wrapper):  # its wrappers would repeat the whole history
            self._bare = self._bare.env
        return self._news()

    def step(self, final_text: str) -> tuple[str | None, float]:
        with self._own_randomness():
            is_over, _ = self._env.step(final_text)
        if not is_over:
            return self._news(), 0.0
        rewards, _ = self._env.close()
        return None, rewards[0]

    def _news(self) -> str:
        _, observations = self._bare.get_observation()
        said = (text for _, text, kind in observations if kind is not textarena.ObservationType.PLAYER_ACTION)
        # Some games log a player's number as a message.
        return "\n".join(text for text in said if isinstance(text, str))

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Games draw from the global generator, and share their worker."""
        random.setstate(self._random)
        yield
        self._random = random.getstate()
