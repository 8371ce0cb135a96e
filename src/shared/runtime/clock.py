"""The event loop's time, which is virtual under the planner."""

import asyncio


def now() -> float:
    return asyncio.get_running_loop().time()
