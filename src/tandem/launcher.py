"""The `rl` command: a trainer and an orchestrator, started together and stopped together."""

import asyncio
import os
import signal
from contextlib import suppress

from inference.stock_vllm import find_vllm, server_dtype
from orchestrator.__main__ import check_trainable
from orchestrator.checkpoint.history import claim, newest_attempt
from shared.config import Config
from shared.config.cli import CONFIG_VARIABLE, read_config
from shared.errors import TandemError, describe_exit
from shared.runtime import exit_reason
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log
from shared.runtime.placement import place, visible_gpus, weakest_gpu
from shared.runtime.processes import kill, run_program, spawn, stop_signals

NOTICE_SECONDS = 5  # for either process to end by itself once the other has


class Launcher:
    """Runs the two processes, passes signals on, and restarts them after a failure."""

    def __init__(self, config: Config) -> None:
        self._config, self._run = config, RunFolder(config.output_dir)
        self._children: list[asyncio.subprocess.Process] = []  # the orchestrator, then any trainer
        self._signals: list[int] = []

    async def launch(self) -> int:
        for signum in stop_signals():
            asyncio.get_running_loop().add_signal_handler(signum, self._on_signal, signum)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, _suspend)
        config = self._config
        max_restarts = config.ckpt.max_restarts
        before = newest_attempt(self._run)
        for restart in range(max_restarts + 1):
            if restart:
                log.warning(f"Restarting the run ({restart} of {max_restarts})")
                # Until this launch has a checkpoint, "latest" could be one of a history that the user is leaving.
                if newest_attempt(self._run) > before or config.ckpt.resume_step is None:
                    config = config.resuming("latest")
            code = await self._attempt(config)
            if code != TandemError.exit_code or self._signals:
                break
        return code

    async def _attempt(self, config: Config) -> int:
        env = {CONFIG_VARIABLE: config.for_child()}
        self._run.trainer_failure.unlink(missing_ok=True)
        orchestrator = await spawn("orchestrator", env)
        self._children = [orchestrator]
        if not config.trainer.simulate:
            self._children.append(await spawn("trainer", env, self._run.log("trainer")))
        endings = [asyncio.create_task(process.wait()) for process in self._children]
        try:
            if self._signals:
                return 128 + self._signals[0]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if orchestrator.returncode in (None, 0):
                await asyncio.wait(endings, timeout=NOTICE_SECONDS)
            is_nudged = orchestrator.returncode is None and self._children[-1].returncode != 0 and not self._signals
            if is_nudged:  # it is either cleaning up, or waiting for a trainer that it never met
                orchestrator.terminate()
            await asyncio.wait(endings[:1], timeout=config.ckpt.grace_period)
            code, trainer_code = orchestrator.returncode, self._children[-1].returncode
        finally:
            for process in self._children:
                await kill(process)
        if code is not None and code >= 0 and not (is_nudged and code > 128):
            return code  # it has said why
        if self._signals:
            return 128 + self._signals[0]
        if is_nudged:
            error = exit_reason.explain_exit(self._run, trainer_code or 0)
        else:
            error = TandemError(f"the orchestrator {describe_exit(code or -signal.SIGKILL)}")
        log.error(f"error: {error}")
        return error.exit_code

    def _on_signal(self, signum: int) -> None:
        if signum == signal.SIGINT and signum in self._signals:
            for process in self._children:
                with suppress(ProcessLookupError):
                    process.kill()
            os._exit(128 + signum)
        self._signals.append(signum)
        if self._children:
            with suppress(ProcessLookupError):
                self._children[0].send_signal(signum)


def _suspend() -> None:
    """Suspending the children too would trip their time limits, and fail rollouts that were healthy."""
    log.warning("Only `rl` is suspended, and the run goes on. To stop it with a checkpoint, use `fg` and then Ctrl-C.")
    os.kill(os.getpid(), signal.SIGSTOP)


def launch() -> int:
    config = read_config("rl", "Train: start a trainer and an orchestrator, which starts its own server.")
    check_trainable(config)
    gpus = visible_gpus()
    placement, gpu = place(config, gpus), weakest_gpu()
    config.model.dtype_on(gpu.capability if gpu else None)  # this and the next refuse what could not start
    if placement.server_gpus and find_vllm(config.inference, has_gpu=bool(gpus)):
        server_dtype(config.model, gpu)
    with claim(config):  # a trainer must not start in a folder that the orchestrator is about to refuse
        pass
    return asyncio.run(Launcher(config).launch())


def main() -> None:
    run_program(launch)


if __name__ == "__main__":
    main()
