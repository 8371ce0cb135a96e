import asyncio
import logging
import signal

import pytest

from shared.errors import InputError, Stopped
from tandem.audit import audit
from tests.orchestrator.test_failures import is_paused
from tests.support.threads import orchestrate_here, urls_flag

FAST = "--trainer.simulate.step-seconds 0.2 --trainer.simulate.sync-seconds 0.1"


@pytest.fixture
def simulate(project, server):
    return lambda flags="", beside=None: orchestrate_here(project.config(f"{urls_flag(server)} {FAST} {flags}"), beside)


@pytest.mark.slow
def test_a_simulated_run_only_pauses_the_servers_resumes_and_sums_up(project, server, simulate, caplog):
    caplog.set_level(logging.INFO, "tandem")
    simulate("--max-steps 3")
    simulate("--max-steps 5 --ckpt.resume-step latest")
    assert [(line["step"], line["time/trainer"]) for line in project.steps()] == [
        (step, pytest.approx(0.2)) for step in range(1, 6)
    ]
    changing = [path for path, _, _ in server.calls if path.startswith(("/pause", "/resume", "/coll", "/update"))]
    assert changing == ["/resume", *["/pause", "/resume"] * 3, "/resume", *["/pause", "/resume"] * 2]
    assert max(group["version"] for group in project.groups()) >= 3 and not audit(project.run.root).breaches
    assert not project.run.weights.exists() and not (project.run.checkpoint_at(5) / "trainer").exists()
    assert "Simulated 2 steps" in caplog.text and f"  {server.url}: " in caplog.text


@pytest.mark.slow
def test_a_stop_in_the_middle_of_a_long_sync_resumes_the_servers_at_once(project, server, simulate):
    async def stop_in_the_sync(teardown):
        while not any(path == "/pause" for path, _, _ in server.calls):
            await asyncio.sleep(0.01)
        teardown.fail(Stopped(signal.SIGINT))

    with pytest.raises(Stopped):
        simulate("--trainer.simulate.sync-seconds 9999", stop_in_the_sync)
    assert not is_paused(server) and project.checkpoints()


@pytest.mark.slow
def test_real_and_simulated_runs_refuse_each_others_checkpoints(project, simulate, train):
    simulate("--max-steps 1")
    with pytest.raises(InputError, match="was simulated, so it has no weights"):
        train("--ckpt.resume-step latest")
    train(f"--max-steps 1 --output-dir {project.folder}/real")
    with pytest.raises(InputError, match="was real, and this run is simulated"):
        simulate(f"--ckpt.resume-step latest --output-dir {project.folder}/real")


@pytest.mark.parametrize(
    "key", ["model.lora", "ckpt.keep_weights_every", "inference.colocate", "trainer.loss.kl_weight"]
)
def test_a_setting_that_needs_a_model_is_refused_by_name(project, key):
    with pytest.raises(InputError, match=f"{key}: needs a real trainer"):
        project.config(f"{FAST} --{key.replace('lora', 'lora.rank')} 1")


@pytest.mark.slow
def test_rl_starts_no_trainer(project, server, command):
    assert "Simulated 4 steps" in command("rl", f"{urls_flag(server)} {FAST}").succeeds().output
    assert not project.run.log("trainer").exists()
