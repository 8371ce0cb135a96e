"""A trainer that a script starts for itself."""

from shared.config import Config
from shared.config.handover import spawn_trainer
from shared.runtime import exit_reason
from shared.runtime.layout import RunFolder
from shared.runtime.processes import kill
from shared.runtime.teardown import Teardown


async def start_own_trainer(config: Config, teardown: Teardown) -> None:
    process = await spawn_trainer(config)

    async def watch() -> None:
        if (code := await process.wait()) and not teardown.failure:
            raise exit_reason.explain_exit(RunFolder(config.output_dir), code)

    async def stop() -> None:
        watching.cancel()
        await kill(process)

    watching = teardown.spawn(watch())
    teardown.push("stopping the trainer", stop)
