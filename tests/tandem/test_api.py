import asyncio

import numpy as np
import pytest
import tomli
import torch

import tandem
from orchestrator.monitor.report import write_report
from shared.config.cli import to_toml
from tests.orchestrator.monitor.test_report import Page
from tests.support.models import EOS, load_reference, reference_logprobs
from tests.support.threads import trainer_thread, urls_flag


@pytest.fixture
def use(project, server):
    def use(work, flags=""):
        async def main():
            async with asyncio.timeout(60), tandem.connect(tomli.loads(to_toml(config))) as client:
                return await work(client)

        config = project.config(f"{urls_flag(server)} {flags}")
        with trainer_thread(config):
            return asyncio.run(main())

    return use


@pytest.mark.parametrize("flags", ["", "--inference.colocate", "--model.lora.rank 8"])
def test_supervised_steps_reach_the_sampler_and_a_state_brings_the_old_weights_back(use, flags):
    async def work(client):
        async def greedy():
            [reply] = await client.sample("1", temperature=0)
            return reply.text, reply.version

        seen = [await greedy()]
        await client.save_state("start")
        for _ in range(30):
            await client.forward_backward([client.supervised_sample("1", "abc")])
            await client.optim_step(np.float64(0.01))
        seen.append(await greedy())
        await client.save_weights_for_sampler()
        seen.append(await greedy())
        path = await client.save_model("taught")
        await client.forward_backward([client.supervised_sample("1", "h")])
        await client.load_state("start")
        await client.save_weights_for_sampler()
        return [*seen, await greedy()], (await client.optim_step())["update_skipped"], path

    (first, unsynced, taught, restored), skipped, path = use(work, flags)
    assert first == unsynced == restored and taught == ("abc", 30) and skipped
    model = load_reference(path / "merged" if "lora" in flags else path)
    assert reference_logprobs(model, [0, 13, 24, 23], [4, 5, 6, EOS]).exp().min() > 0.2


@pytest.mark.parametrize("flags", ["", "--inference.colocate"])
def test_replies_are_trained_at_the_temperature_they_were_sampled_at(use, model_of, flags):
    async def work(client):
        async def group(temperature):
            replies = await client.sample([{"role": "user", "content": "2"}], 4, temperature=temperature)
            await client.forward_backward(reply.to_sample(index - 1.5) for index, reply in enumerate(replies))
            return replies[0]

        replies = await asyncio.gather(group(0.5), group(1.5))
        await client.forward_backward([client.supervised_sample("1", "abc")])  # it has no gap, and adds none
        _, metrics = await asyncio.gather(client.sample("3"), client.optim_step())
        return replies[0], metrics

    reply, metrics = use(work, flags)
    assert 0 < metrics["logprob_gap/mean"] < 1e-4 and not metrics["update_skipped"]
    expected = reference_logprobs(load_reference(model_of("llama")), reply.prompt_ids, reply.ids, 0.5)
    torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=1e-4, rtol=0)


def test_a_reply_is_taught_alike_after_text_messages_and_token_ids(use):
    async def work(client):
        prompts = ("1", [{"role": "user", "content": "1"}], client.encode("1"))
        return [client.supervised_sample(prompt, "abc") for prompt in prompts]

    assert use(work) == [tandem.Sample([0, 13, 24, 23, 4, 5, 6, EOS], [4, 5, 6, 7])] * 3


def test_a_mistake_is_an_error_that_leaves_the_client_as_it_was(use):
    async def work(client):
        good = client.supervised_sample("1", "a")
        assert client.supervised_sample("1", "").tokens == [*client.encode("1"), EOS]
        for call, message in [
            (client.forward_backward([good, tandem.Sample([1, 999], [1])]), "sample 1 has a token outside"),
            (client.forward_backward([tandem.Sample([1, 2], [1], [-1], [1, 2])]), "2 advantages for 1 loss"),
            (client.forward_backward([good], loss="ppo"), "no log-probabilities"),
            (client.forward_backward([tandem.Sample([1, 2], [1], advantage=-1)]), "an advantage but no log-prob"),
            (client.forward_backward([tandem.Sample([1, 2, 3], [1, 2], advantage=[1, 0])]), "an advantage but no"),
            (client.sample("a" * 64), "no room for a reply"),
            (client.sample("a", 2, temperature=0), "or 0 with n = 1"),
            (client.load_state("absent"), "holds no saved state"),
            (client.save_state("../up"), "plain name"),
            (client.save_model(5), "plain name in a string"),
        ]:
            with pytest.raises(tandem.InputError, match=message):
                await call
        return await client.optim_step()

    assert use(work)["tokens/computed"] == 0


@pytest.mark.parametrize("has_manifest", [True, False])  # format 1 has none
def test_a_damaged_state_is_refused_and_the_trainer_goes_on(use, has_manifest):
    async def work(client):
        [data] = (state := await client.save_state("a")).glob("*.distcp")
        whole = data.read_bytes()
        if not has_manifest:
            (state / "manifest.json").unlink()
        await client.forward_backward([client.supervised_sample("1", "a")])
        for damaged in [whole[:-1], *[whole[::-1]] * has_manifest]:
            data.write_bytes(damaged)
            with pytest.raises(tandem.InputError, match=f"is broken: {data.name}"):
                await client.load_state("a")
        assert (await client.optim_step())["grad_norm"] > 0
        data.write_bytes(whole)
        await client.load_state("a")
        return client.version

    assert use(work) == 0


def test_a_state_of_another_model_is_refused_or_pointed_out(use, caplog):
    async def load_both(client):
        with pytest.raises(tandem.InputError, match=r"has no .*lora_A.* of the shape \[2, 32\]"):
            await client.load_state("wider")
        await client.load_state("scaled")

    use(lambda client: client.save_state("wider"), "--model.lora.rank 4")
    use(lambda client: client.save_state("scaled"), "--model.lora.rank 2 --model.lora.alpha 1")
    use(load_both, "--model.lora.rank 2 --model.lora.alpha 8")
    assert "scaled was saved with model.lora.alpha = 1.0, but the config has 8.0" in caplog.text


def test_a_sample_can_have_an_advantage_for_each_token(use):
    async def work(client):
        norms = []
        for positions, advantage in (([1, 2], np.array([0, 2.0])), ([2], torch.tensor(1.0))):
            await client.forward_backward([tandem.Sample([3, 4, 5], positions, [-3.0] * len(positions), advantage)])
            norms.append((await client.optim_step(0))["grad_norm"])
        return norms

    by_token, alone = use(work)
    assert by_token == pytest.approx(alone) and alone > 0


@pytest.mark.slow
def test_a_folder_of_rl_is_refused(train, use):
    train("--max-steps 1")
    with pytest.raises(tandem.InputError, match="holds a run of `rl`"):
        use(None)


def test_a_checkpoint_to_start_from_is_refused(project):
    config = tomli.loads(to_toml(project.config("--ckpt.start-from other/checkpoints/step_2")))
    with pytest.raises(tandem.InputError, match="start_from is for `rl`"):
        asyncio.run(tandem.connect(config).__aenter__())


@pytest.mark.slow
def test_a_script_can_start_its_own_trainer_and_server(project):
    async def main():
        async with tandem.connect(project.config_path, start_trainer=True) as client:
            await client.forward_backward([(await client.sample("1"))[0].to_sample(1.0)])
            return await client.optim_step()

    assert asyncio.run(main())["grad_norm"] > 0


def test_a_reply_ends_at_a_stop(use):
    async def work(client):
        with pytest.raises(tandem.InputError, match="stop should be"):
            await client.sample("1", stop=[""])
        return [await client.sample("1", 8, max_tokens=30, seed=0, stop=stop) for stop in (None, "a")]

    whole, stopped = use(work)
    assert [each.text for each in stopped] == [each.text.partition("a")[0] for each in whole]
    assert any(len(short.ids) < len(long.ids) for short, long in zip(stopped, whole, strict=True))


def test_the_report_plots_what_a_loop_logs_and_not_the_steps_that_it_undid(project, use):
    async def work(client):
        for score in (1, 2, 30):
            await client.forward_backward([client.supervised_sample("1", "abc")])
            await client.optim_step()
            client.log({"mine": np.float32(score), "reward/mean": score / 2})
            await (client.save_state if score == 1 else client.load_state)("first")
        with pytest.raises(tandem.InputError, match="cannot be named 'step'"):
            client.log({"step": 1})

    use(work)
    write_report([project.run.root], project.run.report)
    plots = Page(project.run.report).plots
    assert (plots["mine"][0]["y"], plots["Reward"][0]["y"], plots["Loss"][0]["x"]) == ([1, 30], [0.5, 15], [1, 2])


@pytest.mark.parametrize("flags", ["", "--inference.colocate", "--model.lora.rank 8"])
def test_scores_are_the_models_own_and_change_nothing(use, model_of, flags):
    samples = [tandem.Sample([0, 9, 5, 6, 7], [2, 4], temperature=0.5), tandem.Sample([0, 4, 5], [1, 2])]

    async def work(client):
        await client.forward_backward([tandem.Sample([0, 4, 5], [1, 2], advantage=[1, -2])], loss="weighted")
        await client.optim_step(0.01)
        found = await client.score(samples), await client.score(samples, reference=True)
        with pytest.raises(tandem.InputError, match="sample 1 needs loss positions"):
            await client.score([samples[0], tandem.Sample([0, 4], [0])])
        assert await client.score([]) == [] and await client.sample("1")
        assert (await client.optim_step())["update_skipped"]
        return *found, await client.save_model("trained")

    own, reference, path = use(work, flags)
    for scores, folder in ((own, path / "merged" if "lora" in flags else path), (reference, model_of("llama"))):
        for found, each in zip(scores, samples, strict=True):
            expected = reference_logprobs(load_reference(folder), each.tokens[:1], each.tokens[1:], each.temperature)
            assert found == pytest.approx(expected[np.array(each.positions) - 1].tolist(), abs=1e-4)
    assert own[1][1] < reference[1][1]
