"""Each role's adapter against a plain peft model that is trained on that role's samples alone."""

import math

import peft
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from shared.config import Config
from tests.support.models import load_reference
from tests.support.ranks import on_ranks, whole
from tests.support.threads import single_world
from tests.trainer.test_gradients import TEMPERATURE, make_calls
from tests.trainer.test_updates import distributions, ppo_loss
from trainer import state
from trainer.adapter_metrics import of_all_adapters
from trainer.learners import Learners

LR, MAX_NORM, KL_WEIGHT = 0.01, 0.05, 0.5
OPTIM = {"eps": 1e-3, "weight_decay": 0.5}
PPO = {"function": "ppo", "max_ratio": 1e6}  # as in its paper
BATCH = make_calls()[-1][2:]
ROLES = ("", "default", "default-2")  # peft's name for the main adapter is "default" too
STEPS = [  # the roles share prefixes and whole sequences, and the last of them sits out a step
    {"": BATCH[:5], "default": BATCH[3:], "default-2": BATCH[1:2]},
    {"": BATCH[5:], "default": BATCH[:4], "default-2": []},
    {"": [], "default": BATCH[4:9], "default-2": BATCH[6:]},
]
EXPERTS = ["q_proj", "gate_proj", "up_proj", "down_proj"]
CASES = {
    "plain": {},
    "kl": {"loss": PPO | {"kl_weight": KL_WEIGHT}, "activation_checkpointing": True},
    "updates": {"minibatches": 2, "epochs_per_batch": 2},
    "experts": {"loss": PPO | {"kl_weight": KL_WEIGHT}},
}


def learners_of(world, folder, case="plain", roles=ROLES[1:], **tables):
    trainer = {"optim": OPTIM | {"max_grad_norm": MAX_NORM}, "loss": PPO, "micro_batch_tokens": 120}
    lora = {"rank": 2, "alpha": 4, "target_modules": EXPERTS if case == "experts" else []}
    model = {"name": str(folder), "seq_len": 256, "lora": lora}
    own = {role: {"own_adapter": True} for role in roles}
    return Learners.load(Config(model=model, trainer=trainer | CASES[case], roles=own, **tables), world)


def step(learners, samples):
    """In two calls, so that each role has a gradient pending while the others run."""
    for half in (slice(2), slice(2, None)):
        call = [replace(each, model=role) for role, own in samples.items() for each in own[half]]
        learners.forward_backward(call, TEMPERATURE)
    return learners.optim_step(LR)


def results_on(world, folders, saved):
    found = {}
    for case, folder in folders.items():
        learners, found[case] = learners_of(world, folder, case), []
        for number, samples in enumerate([*STEPS, None]):
            learners[""].policy.exporter.export(saved / case / f"step_{number}")()
            if number == 2:
                state.Snapshot(learners, saved / case / "state").write()
            found[case] += [step(learners, samples)] if samples else []
        learners[""].policy.exporter.merge(saved / case / "step_3/roles/default")()
        scores = learners.score([replace(BATCH[0], model=role) for role in ROLES], TEMPERATURE)
        found[case, "scores"] = [torch.tensor(each) for each in scores]
    return found


@pytest.fixture(scope="module")
def folders(model_of):
    return {case: str(model_of("moe" if case == "experts" else "llama")) for case in CASES}


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)], ids=lambda size: f"{size} ranks")
def results(request, folders, tmp_path_factory):
    args = folders, (saved := tmp_path_factory.mktemp("roles"))
    found = on_ranks(2, results_on, saved, *args) if request.param == 2 else results_on(single_world(), *args)
    return found | {"saved": saved}


def folder_of(export, role):
    return export / "roles" / role if role else export


def kl_loss(model, samples):
    terms = []
    for sample in samples:
        with model.disable_adapter(), torch.no_grad():
            reference, actions = distributions(model, sample)
        logprobs = distributions(model, sample)[0].log_prob(actions)
        log_ratio = reference.log_prob(actions) - logprobs
        terms.append(log_ratio.exp() - log_ratio - 1)
    return torch.cat(terms).mean()


def plain_steps(model, role, case):
    """Yields each step's gradient norms, once the step is taken."""
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, **OPTIM)
    for samples in (each[role] for each in STEPS):
        middle, norms = len(samples) // 2, []
        for part in filter(None, [samples[:middle], samples[middle:]] * 2 if case == "updates" else [samples]):
            optimizer.zero_grad()
            penalty = KL_WEIGHT * kl_loss(model, part) if case in ("kl", "experts") else 0
            (ppo_loss(model, part) + penalty).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(trained, MAX_NORM).item())
            optimizer.step()
        yield norms


@pytest.mark.parametrize("case", CASES)
def test_each_adapter_learns_as_if_its_role_were_alone(results, folders, case):
    exports = results["saved"] / case
    for place, role in enumerate(ROLES):
        start = folder_of(exports / "step_0", role)
        model = peft.PeftModel.from_pretrained(load_reference(folders[case]), start, is_trainable=True).eval()
        for number, norms in enumerate(plain_steps(model, role, case), 1):
            ours = load_file(folder_of(exports / f"step_{number}", role) / "adapter_model.safetensors")
            torch.testing.assert_close(ours, peft.get_peft_model_state_dict(model), atol=2e-5, rtol=0)
            metrics, prefix = results[case][number - 1], f"role/{role}" if role else "main_adapter"
            assert metrics[f"{prefix}/tokens/trained"] == sum(len(each.positions) for each in STEPS[number - 1][role])
            if norms:
                assert metrics[f"{prefix}/grad_norm"] == pytest.approx(sum(norms) / len(norms), rel=1e-3)
                assert max(norms) > MAX_NORM and not metrics["update_skipped"]
        policy, actions = distributions(model, BATCH[0])
        torch.testing.assert_close(results[case, "scores"][place], policy.log_prob(actions), atol=1e-4, rtol=0)
        if role == "default":
            merged, _ = distributions(load_reference(exports / "step_3/roles/default/merged"), BATCH[0])
            torch.testing.assert_close(merged.logits, policy.logits, atol=1e-4, rtol=0)


def weights(learner):
    return {name: whole(each) for name, each in learner.parameters.items()}


def test_one_checkpoint_brings_back_every_adapter_and_its_optimizer(results, folders, tmp_path):
    step(learners := learners_of(single_world(), folders["plain"]), STEPS[1])  # a state that the load must replace
    state.load(learners, results["saved"] / "plain/state")
    step(learners, STEPS[2])
    learners[""].policy.exporter.export(tmp_path / "again")()
    for role in ROLES:
        files = [folder_of(each, role) for each in (tmp_path / "again", results["saved"] / "plain/step_3")]
        torch.testing.assert_close(
            *(load_file(each / "adapter_model.safetensors") for each in files), atol=1e-5, rtol=0
        )


def test_a_new_role_goes_on_from_the_main_adapter_and_a_lost_one_is_refused(results, folders):
    saved = results["saved"] / "plain/state"
    step(learners := learners_of(single_world(), folders["plain"], roles=[*ROLES[1:], "new"]), {"new": BATCH})
    state.check_fits(learners, saved)
    state.load(learners, saved)
    torch.testing.assert_close(weights(learners["new"]), weights(learners[""]), atol=0, rtol=0)
    assert any(each.any() for name, each in weights(learners["new"]).items() if "lora_B" in name)
    assert not learners["new"].optimizer.state and learners["new"].version == 2
    with pytest.raises(ValueError, match=r"roles\.default-2\.own_adapter"):
        state.check_fits(learners_of(single_world(), folders["plain"], roles=["default"]), saved)


def test_all_roles_share_one_critic(folders):
    learners = learners_of(single_world(), folders["plain"], critic={})
    assert list(learners["critic"].policy.model.peft_config) == ["default"]
    assert {"critic/loss", "role/default/loss"} <= set(step(learners, STEPS[0]))


def test_a_steps_metrics_cover_the_adapters_that_had_samples():
    def own(loss, norm):
        return {"loss": loss, "grad_norm": norm, "update_skipped": float(not 0 < norm < math.inf)}

    sizes = {"": 0, "a": 1, "b": 3}
    metrics = of_all_adapters({"": own(0, 0), "a": own(1, 3), "b": own(5, 4)}, sizes)
    assert [metrics[name] for name in ("loss", "grad_norm", "update_skipped", "role/a/loss")] == [4, 5, 0, 1]
    assert of_all_adapters({"": own(0, 0), "a": own(1, math.nan), "b": own(5, 4)}, sizes)["update_skipped"]
