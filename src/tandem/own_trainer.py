"""A trainer that a script starts for itself."""

from shared import last_words
from shared.cli import CONFIG_VARIABLE
from shared.config import Config
from shared.layout import RunFolder
from shared.processes import kill, spawn
from shared.teardown import Teardown


async def start_own_trainer(config: Config, teardown: Teardown) -> None:
    run = RunFolder(config.output_dir)
    run.trainer_failure.unlink(missing_ok=True)
    process = await spawn("trainer", {CONFIG_VARIABLE: config.model_dump_json()}, run.log("trainer"))

    async def watch() -> None:
        if (code := await process.wait()) and not teardown.failure:
            raise last_words.explain_exit(run, code)

    async def stop() -> None:
        watching.cancel()
        await kill(process)

    watching = teardown.spawn(watch())
    teardown.push("stopping the trainer", stop)
