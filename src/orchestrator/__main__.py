"""The `orchestrator` command."""

import asyncio
from functools import partial

from orchestrator.checkpoint.history import claim, newest_attempt
from orchestrator.monitor.trackers import check_installed
from shared.config import Config
from shared.config.cli import read_config
from shared.errors import InputError, describe
from shared.modeling.diffusion.spec import check_pipeline
from shared.runtime.cores import keep_freed_memory
from shared.runtime.logs import capture_libraries, log, log_to_file
from shared.runtime.processes import collect_rarely, large_imports, run_program, without_torch
from shared.runtime.teardown import Teardown


def check_trainable(config: Config) -> None:
    if not config.env:
        raise InputError("env: there is nothing to train on. Add an [[env]] table with `data` and `reward`.")
    check_installed(config)
    check_pipeline(config)


def orchestrate() -> None:
    config = read_config("orchestrator", "Run the training loop, with a trainer that is started separately.")
    check_trainable(config)
    with claim(config) as run:
        log_to_file(run.log("orchestrator"))
        log.info("Checking the data and the rewards")
        without_torch()
        keep_freed_memory()
        with large_imports():
            from orchestrator.monitor.closing import write_closing
            from orchestrator.run import orchestrate
        capture_libraries()
        collect_rarely()

        async def protected() -> None:
            async with Teardown() as teardown:
                teardown.handle_signals()
                teardown.push("writing the report", partial(write_closing, config, run, teardown, newest_attempt(run)))
                await orchestrate(config, run, teardown)

        try:
            asyncio.new_event_loop().run_until_complete(protected())  # `asyncio.run` would wait for idle threads
        except Exception as error:
            log.debug(describe(error))
            raise


def main() -> None:
    run_program(orchestrate)


if __name__ == "__main__":
    main()
