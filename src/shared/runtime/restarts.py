"""How the orchestrator gets a new trainer from `rl`, which started both and keeps the count of restarts."""

import os
import signal

from shared.config import Config

RESTARTS_VARIABLE = "_TANDEM_RESTARTS_LEFT"  # set by `rl`
NEW_TRAINER_SIGNAL = signal.SIGUSR2  # schedulers use SIGUSR1
_LEFT = os.environ.pop(RESTARTS_VARIABLE, None)  # removed, so that no grandchild takes it for its own


def num_restarts_left(config: Config) -> int:
    return config.ckpt.max_restarts if _LEFT is None else int(_LEFT)


def ask_for_new_trainer() -> None:
    """Without `rl`, it is for whoever started the old one to start another."""
    if _LEFT is not None:
        os.kill(os.getppid(), NEW_TRAINER_SIGNAL)
