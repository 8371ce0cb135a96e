"""A real OpenEnv server. It runs in the Python that TANDEM_TEST_OPENENV names: openenv_server.py PORT text|json"""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Words(Action):
    message: str


class Number(Action):
    value: int


class Hint(Observation):
    text: str


class Guess(Environment):
    def reset(self, seed=None, episode_id=None, secret=None, **_):
        self.secret = secret
        return Hint(text=f"Game {seed}. Guess.")

    def step(self, action, timeout_s=None, **_):
        is_right = (action.message if isinstance(action, Words) else str(action.value)) == str(self.secret)
        return Hint(text="No.", done=is_right, reward=1 if is_right else -0.25)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(Guess, Words if sys.argv[2] == "text" else Number, Hint)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
