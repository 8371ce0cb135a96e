"""An engine with no model behind it."""

from pathlib import Path

from orchestrator.rollouts.generation import Completion, Sampling, TokenPrompt
from orchestrator.servers.engine import Activity, Part
from orchestrator.servers.weights import UNTOUCHED_LABEL
from shared.runtime.clock import now


class NullEngine:
    """An `Engine` that keeps its label and does nothing else, for rollouts that come from the data or a simulation."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.label = UNTOUCHED_LABEL

    async def generate(
        self, prompt: TokenPrompt, sampling: Sampling, *, cache_salt: str, adapter: str | None
    ) -> list[Completion]:
        return []

    async def read_label(self, timeout: float) -> str:
        return self.label

    async def write_label(self, label: str) -> None:
        self.label = label

    async def read_progress(self, timeout: float) -> float | None:
        return now()

    async def read_activity(self, timeout: float) -> Activity | None:
        return None

    async def is_paused(self) -> bool:
        return False

    async def is_sleeping(self) -> bool:
        return False

    async def send_weights(self, upload: object, *, may_patch: bool) -> tuple[Path, int]:
        return Path(), 0

    # It never fails, and has neither weights nor a device.
    async def check_settings(self, *, will_reload: bool) -> None: ...
    async def generate_anything(self) -> None: ...
    async def check_health(self, timeout: float) -> None: ...
    async def pause(self) -> None: ...
    async def resume(self) -> None: ...
    async def load_weights(self, path: Path) -> None: ...
    async def load_adapter(self, name: str, path: Path) -> None: ...
    async def unload_adapter(self, name: str) -> None: ...
    async def sleep(self) -> None: ...
    async def wake(self, part: Part | None = None) -> None: ...
    async def close(self) -> None: ...
