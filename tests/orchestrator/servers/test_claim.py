"""One run at a time on a server, and no training on what another run's weights have sampled."""

import asyncio
import shutil

import pytest

from orchestrator.servers.claim import LAPSE_SECONDS, RENEW_SECONDS, Claim
from orchestrator.servers.engine import ServerError
from orchestrator.servers.weights import UNTOUCHED_LABEL
from shared.errors import InputError
from shared.runtime.tasks import now
from tandem.plan.clock import run_virtually
from tests.support.models import make_model


class LabelledEngine:
    url, label = "server", UNTOUCHED_LABEL

    async def read_label(self, timeout):
        return self.label

    async def write_label(self, label):
        self.label = label


async def keep_renewing(claim):
    while True:
        await asyncio.sleep(1)
        await claim.renew()


def test_a_claim_keeps_others_out_until_it_is_released_or_lapses(tmp_path):
    async def main():
        engine = LabelledEngine()
        (tmp_path / "run").mkdir()
        first, second = (
            Claim(engine, folder, 1)
            for folder in (tmp_path / "run", shutil.copytree(tmp_path / "run", tmp_path / "copy"))
        )
        await first.take()
        await first.name_weights("first-v1")
        renewing = asyncio.create_task(keep_renewing(first))
        for _ in range(5):
            await asyncio.sleep(LAPSE_SECONDS)
            with pytest.raises(InputError, match="server is in use by another run"):
                await second.wait_until_free(1)
            with pytest.raises(ServerError, match="in use"):
                await second.take()
        renewing.cancel()
        await first.confirm()
        stopped_at = now()
        await second.wait_until_free(1)
        assert LAPSE_SECONDS - RENEW_SECONDS <= now() - stopped_at <= LAPSE_SECONDS + 1
        await second.take()
        label = engine.label
        for call in (first.renew, first.confirm, first.take, lambda: first.name_weights("first-v2")):
            with pytest.raises(ServerError, match="in use"):
                await call()
        await first.release()
        assert engine.label == label
        await second.release()
        assert engine.label == "first-v1"

    run_virtually(main())


def test_a_resume_takes_over_from_its_own_crashed_start_at_once(tmp_path):
    async def main():
        engine, began = LabelledEngine(), now()
        await Claim(engine, tmp_path, 1).take()
        await (resumed := Claim(engine, tmp_path, 1)).wait_until_free(1)
        await resumed.take()
        await resumed.confirm()
        assert now() == began

    run_virtually(main())


@pytest.mark.slow
@pytest.mark.parametrize("label", ["other-1.0-v7", "held:a1.b2.3/other-1.0-v7"])
def test_what_was_sampled_under_other_weights_is_not_trained(project, server, train, tmp_path, label, monkeypatch):
    """The other run is an earlier release, which claims nothing, or one that took over and then crashed."""
    monkeypatch.setattr("orchestrator.servers.claim.LAPSE_SECONDS", 1)
    other, num_foreign = make_model(tmp_path / "other", seed=9), 0

    async def take_over_under_a_request(request, body, handler):
        nonlocal num_foreign
        if request.path == "/v1/completions" and len(project.steps()) == 1 and not num_foreign:
            num_foreign += 1
            server.server.label = label
            await server.server._on_engine(server.server._engine.reload, str(other))
        return await handler(request)

    server.hook = take_over_under_a_request
    train("--buffer.max-staleness 0 --eval.env [] --max-steps 3 --inference.max-requests-per-second 20")
    assert num_foreign and len(project.steps()) == 3 and not project.rollouts("failed")
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-4
    assert not server.server.label.startswith("held:")
