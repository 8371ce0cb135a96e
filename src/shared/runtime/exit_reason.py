"""Why the trainer died, left in the run folder for the orchestrator and the launcher to show."""

from contextlib import suppress

from shared.errors import InputError, TandemError, TrainerLost, describe, describe_exit, exit_code_of
from shared.runtime.layout import RunFolder
from shared.runtime.logs import tail
from shared.runtime.redaction import hide


def leave(run: RunFolder, error: BaseException, *, overrule: bool = False) -> None:
    """The first rank to fail makes the others fail, so the first account is the one that stays."""
    mode = "w" if overrule else "x"
    with suppress(OSError), run.trainer_failure.open(mode, encoding="utf-8", errors="replace") as file:
        file.write(f"{exit_code_of(error)}\n{hide(describe(error))}")


def read(run: RunFolder) -> TandemError | None:
    try:
        code, _, text = run.trainer_failure.read_text(encoding="utf-8").partition("\n")
    except FileNotFoundError:
        return None
    return (InputError if code == str(InputError.exit_code) else TrainerLost)(f"the trainer failed: {text}")


def explain_exit(run: RunFolder, returncode: int) -> TandemError:
    """For the trainer's parent. One that left no words is explained by the end of its log."""
    return read(run) or TandemError(f"the trainer {describe_exit(returncode)}:\n{tail(run.log('trainer'))}")
