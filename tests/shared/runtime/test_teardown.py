import asyncio
import signal

import pytest

from shared.errors import Stopped
from shared.runtime.tasks import uninterrupted
from shared.runtime.teardown import Teardown


def run_with_stages(body, ran):
    async def stage(name):
        await asyncio.sleep(0)
        ran.append(name)
        if name != "middle":
            raise OSError(f"{name} broke")

    async def main():
        async with Teardown() as teardown:
            for name in ("last", "middle", "first"):
                teardown.push(f"running {name}", lambda name=name: stage(name))
            await body(teardown)

    asyncio.run(main())


async def raising():
    raise ValueError("the cause")


async def in_the_body(teardown):
    await raising()


async def in_a_task_group(teardown):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(raising())


async def in_the_background(teardown):
    teardown.spawn(raising())
    await asyncio.Event().wait()


async def as_the_body_ends(teardown):
    teardown.fail(ValueError("the cause"))


@pytest.mark.parametrize("body", [in_the_body, in_a_task_group, in_the_background, as_the_body_ends])
def test_the_first_failure_is_raised_and_every_stage_runs(body):
    ran = []
    with pytest.raises(ValueError, match="the cause") as caught:
        run_with_stages(body, ran)
    assert ran == ["first", "middle", "last"]
    first, last = caught.value.__notes__
    assert first.startswith("Then, while running first") and last.endswith("last broke")


def test_a_stage_that_fails_after_a_good_run_is_the_failure():
    with pytest.raises(OSError, match="first broke"):
        run_with_stages(lambda teardown: asyncio.sleep(0), [])


def test_a_signal_waits_for_uninterrupted_work_and_is_not_swallowed():
    done = []

    async def work(teardown):
        teardown.fail(Stopped(signal.SIGTERM))
        await asyncio.sleep(0.01)
        done.append("work")

    async def body(teardown):
        await uninterrupted(work(teardown))
        done.append("rest of the body")

    with pytest.raises(Stopped):
        run_with_stages(body, [])
    assert done == ["work"]
