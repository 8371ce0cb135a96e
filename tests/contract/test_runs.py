"""Whole runs: train, sync, sample."""

import peft
import pytest
import torch

from shared.runtime.layout import steps_in
from tandem.audit import audit
from tests.contract.conftest import LONG, serving
from tests.support.agents import use_an_agent
from tests.support.models import load_reference, reference_logprobs
from tests.support.policies import LORA, ROLES, assert_each_role_was_sampled_by_its_adapter, use_roles
from tests.support.threads import urls_flag, wait_until

pytestmark = pytest.mark.slow

LARGE_UPDATES = "--buffer.max-staleness 0 --trainer.optim.lr 0.01 --sampling.temperature 0.7 --group-size 8"


def assert_on_policy_after_large_updates(project, model):
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-3
    base = load_reference(model)
    moved = [
        (torch.tensor(row["logprobs"]) - reference_logprobs(base, row["prompt_ids"], row["completion_ids"], 0.7)).abs()
        for row in project.rollouts()[-32:]
    ]
    assert torch.cat(moved).mean() > 0.3


@pytest.mark.parametrize("colocate", [False, True])
def test_on_policy_the_gap_stays_small(project, model, train, colocate):
    train(f"{LONG} {LARGE_UPDATES} --inference.colocate {colocate}")
    assert_on_policy_after_large_updates(project, model)


@pytest.mark.parametrize("colocate", [False, True])
def test_several_steps_before_one_sync(project, train, colocate):
    flags = "--inference.sync-interval 3 --buffer.max-staleness 2 --max-steps 7 --eval.interval 99"
    train(f"{LONG} {flags} --inference.colocate {colocate} --trainer.optim.lr 0.01")
    assert [line["staleness/max"] for line in project.steps()] == [0, 1, 2, 0, 1, 2, 0]
    assert [line["logprob_gap/mean"] < 1e-3 for line in project.steps()] == [True, False, False] * 2 + [True]


def test_an_agents_calls_are_trained_on_policy(project, train):
    use_an_agent(project)
    train(f"{LONG} {LARGE_UPDATES} --max-steps 2 --groups-per-step 2 --group-size 4 --eval.env []")
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-3
    assert not any(line["update_skipped"] or line["rollouts/failed"] for line in project.steps())


def test_lora_on_a_server_that_tandem_starts(project, model, backend, command):
    rl = command("rl", f"{backend} {LARGE_UPDATES} --model.lora.rank 4 --max-steps 5").succeeds()
    rl.assert_all_gone()
    assert_on_policy_after_large_updates(project, model)
    final = project.run.weights_at(5)
    assert list(steps_in(project.run.weights)) == [5] and not (final / "model.safetensors").exists()
    adapted, merged = peft.PeftModel.from_pretrained(load_reference(model), final), load_reference(final / "merged")
    tokens = torch.arange(20)[None]
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-3, rtol=0)


@pytest.mark.exhaustive
def test_a_run_on_two_servers_survives_one_being_killed_and_restarted(project, backend, server, command):
    with serving(project, backend) as second:
        # The cap leaves the cores to the server that restarts.
        flags = f"{LONG} {urls_flag(server, second)} --max-steps 100000 --inference.max-requests-per-second 4"
        rl = command(
            "rl", f"{flags} --eval.env [] --ckpt.interval 100000 --buffer.max-staleness 0 --inference.outage-timeout 10"
        )
        rl.wait_for("step 2/")
        second.command.kill_all()
        rl.wait_for("out of service")
        step = len(project.steps())
        second.start().wait()
        rl.wait_for(f"{second.url} is back")
        assert len(project.steps()) > step
        server.command.family()[0].suspend()  # now the one that came back does all the work
        try:
            step = len(project.steps())
            wait_until(lambda: len(project.steps()) > step + 2, 120)
        finally:
            server.command.family()[0].resume()
        rl.process.terminate()
        assert rl.wait() == 143
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-3
    assert not project.rollouts("failed") and not audit(project.run.root).breaches


@pytest.mark.exhaustive
def test_weights_reach_a_server_that_knows_nothing_of_the_run_folder(project, model, backend, command, tmp_path):
    network = f"--inference.weight-transport network --inference.weights-dir {tmp_path}/received"
    with serving(project, f"{backend} {network} --output-dir /nowhere") as server:
        command("rl", f"{LONG} {network} {urls_flag(server)} {LARGE_UPDATES}").succeeds()
        held = [path.read_bytes() for path in tmp_path.glob("received/*/*/model.safetensors")]
        assert held == [(project.run.weights_at(4) / "model.safetensors").read_bytes()]
        server.command.process.kill()
        server.command.assert_all_gone()
    assert_on_policy_after_large_updates(project, model)
    assert all(line["sync/bytes"] for line in project.steps()[1:])


@pytest.mark.exhaustive
@pytest.mark.parametrize("transport", ["files", "network"])
def test_roles_with_one_prompt_get_their_own_adapters_and_cached_prefixes(project, model, backend, command, transport):
    use_roles(project)
    flags = f"--inference.weight-transport {transport} --ckpt.keep-weights-every 1 --max-steps 5 --eval.env []"
    command("rl", f"{backend} {LORA} {ROLES} {flags}").succeeds().assert_all_gone()
    assert_each_role_was_sampled_by_its_adapter(project, model, 5)
    assert max(line["logprob_gap/mismatch"] for line in project.steps()) < 1e-3
