"""The `orchestrator` command."""

import asyncio
import importlib
import shutil

from orchestrator.checkpoint.history import claim, newest_attempt
from orchestrator.checkpoint.mirror import start_from_mirror
from orchestrator.monitor.trackers import check_installed
from shared.config import Config
from shared.config.cli import read_config
from shared.errors import InputError, describe
from shared.modeling.diffusion.spec import check_pipeline
from shared.runtime.beacon import Beacon
from shared.runtime.cores import keep_freed_memory
from shared.runtime.grace import end_after_grace
from shared.runtime.layout import RunFolder
from shared.runtime.logs import capture_libraries, log, log_to_file
from shared.runtime.processes import collect_rarely, is_child, large_imports, run_program, without_torch
from shared.runtime.teardown import Teardown


def check_trainable(config: Config) -> None:
    if not config.env:
        raise InputError("env: there is nothing to train on. Add an [[env]] table with `data` and `reward`.")
    check_installed(config)
    check_pipeline(config)


def orchestrate() -> None:
    config = read_config("orchestrator", "Run the training loop, with a trainer that is started separately.")
    check_trainable(config)
    with claim(config) as run, Beacon(run) as beacon:
        log_to_file(run.log("orchestrator"))
        if not is_child():  # otherwise `rl` has
            start_from_mirror(config, run)
        log.info("Checking the data and the rewards")
        without_torch()
        keep_freed_memory()
        try:
            loop = asyncio.new_event_loop()  # `asyncio.run` would wait for idle threads
            loop.run_until_complete(_protected(config, run, beacon))
        except Exception as error:
            log.debug(describe(error))
            raise


async def _protected(config: Config, run: RunFolder, beacon: Beacon) -> None:
    from orchestrator.servers.supervisor import start_servers

    attempt_before = newest_attempt(run)

    async def close() -> None:
        from orchestrator.closing import write_closing

        await write_closing(config, run, teardown, attempt_before)

    def limit_the_stop() -> None:
        if not is_child():  # otherwise `rl` does
            end_after_grace(run, config.ckpt.grace_period, beacon.end_past_grace)

    async with Teardown() as teardown:
        teardown.handle_signals(on_sigterm=limit_the_stop)
        teardown.push("writing the report", close)
        servers = await start_servers(config, teardown)  # first, since they take the longest to start
        with large_imports():
            importlib.import_module("orchestrator.closing")  # so that `close` never waits for the thread below
            await asyncio.to_thread(importlib.import_module, "orchestrator.run")  # a thread keeps Ctrl-C prompt
        from orchestrator.run import orchestrate

        capture_libraries()
        collect_rarely()
        await orchestrate(config, run, teardown, servers, beacon)
    shutil.rmtree(run.image_features, ignore_errors=True)  # a run that was stopped keeps them for its resume


def main() -> None:
    run_program(orchestrate)


if __name__ == "__main__":
    main()
