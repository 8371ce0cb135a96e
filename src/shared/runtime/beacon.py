"""A run's side of `tandem status`, `watch`, `stop` and `set`: a thread that writes its status and reads requests.

`rl` and its orchestrator each have one. The orchestrator's writes while that process lives, and `rl`'s before and
after, since only `rl` knows whether a failure ends the run.
"""

import fcntl
import os
import secrets
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Any, Self

import msgspec

from shared.errors import Stopped, TandemError, describe, exit_code_of
from shared.runtime.files import remove
from shared.runtime.layout import RunFolder
from shared.runtime.logs import log
from shared.runtime.redaction import hide
from shared.runtime.run_status import Answer, Request, RunState, RunStatus, boot_id, mailbox_of

TICK_SECONDS = 0.5
NUM_ANSWERS_KEPT = 20
LAUNCH_VARIABLE = "_TANDEM_LAUNCH"  # set by `rl`
_PARENTS_LAUNCH = os.environ.pop(LAUNCH_VARIABLE, None)  # removed, so that no grandchild takes it for its own


class Beacon:
    """Enter it while holding the folder's claim. A thread does the work, so a blocked event loop can still be stopped.

    A request to stop becomes a SIGTERM to this process, and so takes the path of any other stop.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run, self._mailbox = run, mailbox_of(run)
        self.launch = _PARENTS_LAUNCH or secrets.token_hex(8)
        self._status = RunStatus(self.launch, socket.gethostname(), boot_id())
        self._to_answer: list[Request] = []  # all of this launch's, with those that have their answer
        self._is_writer, self._is_asked_to_stop, self._is_closed = True, False, False
        self._mutex, self._wake, self._resources = threading.RLock(), threading.Event(), ExitStack()

    def __enter__(self) -> Self:
        with suppress(OSError):  # without the lock, a reader takes longer to find a run dead
            fcntl.flock(self._resources.enter_context(self._run.status_lock.open("a+b")), fcntl.LOCK_SH)
        if _PARENTS_LAUNCH:
            self.take_over()
            self._is_writer = True  # it has the claim
        else:
            remove(self._run.requests)
        self._write()
        threading.Thread(target=self._tick, name="beacon", daemon=True).start()
        return self

    def __exit__(self, kind: object, caught: BaseException | None, traceback: object) -> None:
        error = caught
        if isinstance(caught, KeyboardInterrupt):
            error = Stopped(caught.args[0] if caught.args else signal.SIGINT)
        if isinstance(error, Stopped):
            with self._mutex:
                self._read_requests()  # `rl` may have seen one first, and passed its signal on
            error.args = (self._crediting_the_request(str(error)),)
        if error is None:
            self.end(0)
        else:
            self.end(exit_code_of(error), describe(error))
        self._resources.close()
        if error and error is not caught:  # an interrupt can name only the signal
            raise error from None

    def update(self, **fields: Any) -> None:
        """Fields of `RunStatus`, for the next tick."""
        self._status = msgspec.structs.replace(self._status, **fields)

    def end(self, exit_code: int, reason: str | None = None) -> None:
        """Write the last status. Only the first call counts."""
        state = RunState.STOPPED if exit_code > 128 else RunState.FAILED if exit_code else RunState.FINISHED
        reason = self._crediting_the_request(hide(reason or self._status.reason or "")) if exit_code else ""
        with self._mutex:
            self.update(state=RunState.STOPPING if _PARENTS_LAUNCH else state, reason=reason or None)
            self._write()
            self._is_closed = True
        self._wake.set()

    def end_past_grace(self) -> None:
        self.take_over()
        self.end(TandemError.exit_code, "it was ended, since it did not stop within ckpt.grace_period")

    def hand_over(self) -> None:
        """For `rl`, as it starts an orchestrator."""
        with self._mutex:
            self._write()
            self._is_writer = False

    def unanswered(self) -> list[Request]:
        return self._to_answer[self._status.num_answered :]

    def answer(self, request: Request, answer: Answer) -> None:
        """Call for each of `unanswered`, in order."""
        newest = [*self._status.answers.items(), (request.id, answer)][-NUM_ANSWERS_KEPT:]
        self.update(num_answered=self._status.num_answered + 1, answers=dict(newest))
        self._wake.set()

    def take_over(self) -> None:
        """Unless a new run has claimed the folder since this one's orchestrator ended."""
        with self._mutex:
            last = None
            with suppress(OSError):
                last = self._mailbox.last_reply()
            self._is_writer = last is None or last.launch == self.launch
            self._status = last if last and self._is_writer else self._status

    def _tick(self) -> None:
        while not self._is_closed:
            self._wake.wait(TICK_SECONDS)
            self._wake.clear()
            with self._mutex:
                if not self._is_closed:
                    self._heed_requests()
                    self._write()

    def _heed_requests(self) -> None:
        was_asked_to_stop = self._is_asked_to_stop
        self._read_requests()
        if self._is_asked_to_stop and not was_asked_to_stop:
            if self._is_writer:
                log.info("`tandem stop` has asked the run to stop")
            os.kill(os.getpid(), signal.SIGTERM)

    def _read_requests(self) -> None:
        requests = []
        try:
            lines = self._mailbox.requests()
        except OSError:
            return
        for line in lines:
            with suppress(msgspec.DecodeError):  # it is blank, or still being written
                requests.append(msgspec.json.decode(line, type=Request))
        own = [request for request in requests if request.launch == self.launch]
        self._to_answer = [request for request in own if not request.stop]
        self._is_asked_to_stop |= any(request.stop for request in own)

    def _crediting_the_request(self, reason: str) -> str:
        """Names `tandem stop` in place of the signal that it became."""
        if not self._is_asked_to_stop:
            return reason
        return reason.replace(str(Stopped(signal.SIGTERM)), "stopped by `tandem stop`", 1)

    def _write(self) -> None:
        if self._is_writer and not self._is_closed:
            with suppress(OSError):  # the metrics will report a full disk
                self._mailbox.reply(msgspec.structs.replace(self._status, tick=secrets.randbits(48)))
