import asyncio

import pytest

from orchestrator.closing import write_closing
from shared.runtime.teardown import Teardown


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--max-steps 4 --epochs 2", "a higher max_steps"),
        ("--max-steps 9 --epochs 2", "a higher epochs"),
        ("--ckpt.resume-step 2 --buffer.from-scratch", "a higher max_steps, and without buffer.from_scratch"),
    ],
)
def test_the_advice_names_the_limit_that_ended_the_run(project, caplog, flags, advice):
    project.run.checkpoint_at(4).mkdir(parents=True)
    with caplog.at_level("INFO", "tandem"):
        asyncio.run(write_closing(project.config(flags), project.run, Teardown(), 0))
    assert caplog.messages[-1].endswith(advice)
