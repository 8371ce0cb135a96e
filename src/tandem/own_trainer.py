"""A trainer that a script starts for itself."""

from shared.config import Config
from shared.config.handover import spawn_with_config
from shared.runtime import exit_reason
from shared.runtime.layout import RunFolder
from shared.runtime.processes import kill
from shared.runtime.teardown import Teardown


async def start_own_trainer(config: Config, teardown: Teardown) -> None:
    run = RunFolder(config.output_dir)
    run.trainer_failure.unlink(missing_ok=True)
    process = await spawn_with_config("trainer", config, log_path=run.log("trainer"))

    async def watch() -> None:
        if (code := await process.wait()) and not teardown.failure:
            raise exit_reason.explain_exit(run, code)

    async def stop() -> None:
        watching.cancel()
        await kill(process)

    watching = teardown.spawn(watch())
    teardown.push("stopping the trainer", stop)
