"""Tries a loss of the user's as the trainer does at its start. It is a process of its own, since it needs torch."""

from shared.config.cli import read_config
from shared.runtime.processes import run_program
from trainer.losses import Loss


def try_loss() -> None:
    config = read_config("tandem check", "")
    Loss(config.trainer.loss, may_take_arrays=bool(config.algorithm))


if __name__ == "__main__":
    run_program(try_loss)
