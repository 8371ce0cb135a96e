"""Why the trainer died, left in the run folder for the orchestrator and the launcher to show."""

from contextlib import suppress

from shared.errors import InputError, TandemError, describe, exit_code_of
from shared.layout import RunFolder


def leave(run: RunFolder, error: BaseException, *, overrule: bool = False) -> None:
    """The first rank to fail makes the others fail, so the first account is the one that stays."""
    with (
        suppress(OSError),
        run.trainer_failure.open("w" if overrule else "x", encoding="utf-8", errors="replace") as file,
    ):
        file.write(f"{exit_code_of(error)}\n{describe(error)}")


def read(run: RunFolder) -> TandemError | None:
    try:
        code, _, text = run.trainer_failure.read_text(encoding="utf-8").partition("\n")
    except FileNotFoundError:
        return None
    return (InputError if code == str(InputError.exit_code) else TandemError)(f"the trainer failed: {text}")
