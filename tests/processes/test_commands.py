"""The commands, as users run them."""

import subprocess
import sys
from statistics import fmean

import psutil
import pytest

from tandem.audit import audit
from tests.support.models import load_reference
from tests.support.threads import free_port, urls_flag, wait_until


def listening_hosts(command):
    sockets = [each for process in command.family() for each in process.net_connections()]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_rl_raises_the_reward(project, command, ranks):
    (project.folder / "trainer.py").write_text("raise SystemExit('the working directory must not shadow a package')")
    flags = "--max-steps 30 --trainer.optim.lr 5e-3 --group-size 8 --eval.interval 30 --eval.temperature 1"
    rl = command("rl", f"{flags} --trainer.ranks {ranks} --ckpt.interval 15")
    rl.wait_for("step 2/30")
    assert listening_hosts(rl) == {"127.0.0.1"}
    assert {"tcache_count=0" in each.environ().get("GLIBC_TUNABLES", "") for each in rl.family("trainer")} == {True}
    rl.succeeds().assert_all_gone()

    rewards = [line["reward/mean"] for line in project.steps()]
    assert rewards[0] < 0.25 and fmean(rewards[-3:]) > 0.7  # only step 1 is sure to be sampled before any update
    before, after = (line["eval/letters/reward"] for line in project.evals())
    assert after > before + 0.3
    assert rl.output.count("/30  reward ") == 30 and "weights/step_30" in rl.output
    assert [each.name for each in project.run.weights.iterdir()] == ["step_30"]
    assert load_reference(project.run.weights_at(30))
    reloads = [line for line in project.run.log("inference").read_text().splitlines() if "Loaded" in line]
    assert len(reloads) == 30 and reloads[0].endswith("step_1")  # none for version 0, which the server started with
    assert not audit(project.run.root).breaches


@pytest.mark.slow
@pytest.mark.parametrize(("first", "ready"), [("trainer", "Listening on"), ("orchestrator", "Waiting for the trainer")])
def test_trainer_and_orchestrator_start_in_either_order(project, server, command, first, ready):
    one = command(first, urls_flag(server))
    one.wait_for(ready)
    command("orchestrator" if first == "trainer" else "trainer", urls_flag(server)).succeeds()
    one.succeeds()
    assert project.checkpoints() == [2, 4]


@pytest.mark.slow
def test_the_models_load_while_the_data_is_checked_and_end_with_a_refusal(project, command):
    project.set_reward(f"import os, time\nwhile not os.path.exists('{project.folder}/go'): time.sleep(0.1)\n")
    rl = command("rl", "--env.0.reward-timeout 200")
    for name, ready in (("trainer", "is ready on"), ("inference", "Serving")):
        wait_until(lambda log=project.run.log(name), ready=ready: log.exists() and ready in log.read_text())  # noqa: B008
    (project.folder / "go").touch()
    assert rl.wait() == 2 and "many_a" in rl.output
    rl.assert_all_gone()


@pytest.mark.slow
def test_a_trainer_of_two_torchrun_nodes_with_a_secret_and_a_server_by_itself(project, command):
    port, env = free_port(), {"GLOO_SOCKET_IFNAME": "lo", "TANDEM_SECRET": "shared by the nodes of this run"}
    flags = (
        f'--inference.urls ["http://127.0.0.1:{port}"] --inference.port {port} --buffer.max-staleness 0 '
        f"--trainer.address tcp://127.0.0.1:{free_port()}"
    )
    inference = command("inference", flags)
    launch = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "trainer"]
    nodes = [
        command("torchrun", args=[f"--node-rank={rank}", *launch, *project.args(flags)], env=env) for rank in (0, 1)
    ]
    command("orchestrator", flags, env).succeeds()
    assert all(f"Rank {rank} of 2" in node.succeeds().output for rank, node in enumerate(nodes))
    assert all(line["logprob_gap/mean"] < 1e-4 for line in project.steps())
    inference.process.terminate()
    assert inference.wait() == 143


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rl", "trainer", "orchestrator", "inference"])
def test_help_and_config_errors_come_before_any_large_import(command, name):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    helped, refused = command(name, "--help", env).succeeds(), command(name, "--max-step 3", env)
    assert refused.wait() == 2 and "max_step: unknown key. Did you mean max_steps?" in refused.output
    assert "--buffer.max-staleness" in helped.output
    imported = {line.rpartition("|")[2].strip() for line in (helped.output + refused.output).splitlines()}
    assert "pydantic" in imported and not imported & {"torch", "transformers", "datasets"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"), [("n-layers 1", "model.overrides.n_layers"), ("intermediate-size 64", "the right shape")]
)
def test_rl_names_a_bad_override_and_leaves_nothing_running(command, override, message):
    rl = command("rl", f"--model.overrides.{override}")
    assert rl.wait() == 2 and message in rl.output and "Traceback" not in rl.output
    rl.assert_all_gone()


def test_a_child_ends_when_its_parent_is_killed():
    script = """
import asyncio, time
from shared.runtime.processes import spawn
async def main():
    child = await spawn("orchestrator.workers.worker", {}, stdin=0)
    print(child.pid, flush=True)
    time.sleep(600)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        assert wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 15)
