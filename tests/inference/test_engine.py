import numpy as np
import peft
import pytest
import torch
from safetensors import SafetensorError

from inference.text import reloading
from inference.text.engine import Engine
from inference.text.products import FastestForm
from inference.text.sampling import sample
from inference.text.sequences import Sequence
from shared.config import Config
from shared.errors import InputError
from shared.runtime.files import is_unused
from tests.support.models import ARCHITECTURES, EOS, VOCAB, load_reference, make_model, reference_logprobs


def make_engine(folder, seq_len=700, **inference):
    return Engine(Config(model={"name": str(folder), "seq_len": seq_len}, inference=inference))


def make_sequences(prompt_sizes, max_tokens=30, stop=(EOS,)):
    """Four of each prompt, and the prompts share an opening."""
    rng = np.random.default_rng(0)
    opening = rng.integers(len(VOCAB), size=8).tolist()
    prompts = [(opening + rng.integers(len(VOCAB), size=size).tolist())[:size] for size in prompt_sizes]
    return [
        Sequence(prompt, max_tokens, 0.7, frozenset(stop), np.random.default_rng([number, seed]))
        for number, prompt in enumerate(prompts)
        for seed in range(4)
    ]


def run(engine, sequences, arrivals_a_step=3):
    queue = list(sequences)
    while not all(sequence.finish_reason for sequence in sequences):
        engine.waiting.extend(queue[:arrivals_a_step])
        del queue[:arrivals_a_step]
        engine.step()
    return sequences


def assert_exact(model, sequence, part=slice(None)):
    expected = reference_logprobs(model, sequence.prompt, sequence.completion, sequence.temperature)
    torch.testing.assert_close(torch.tensor(sequence.logprobs)[part], expected[part], atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logprobs_are_the_models_own_as_requests_come_and_go(model_of, kind):
    model = load_reference(model_of(kind))
    for sequence in run(make_engine(model_of(kind)), make_sequences([1, 5, 30, 300])):
        assert_exact(model, sequence)


def test_prompts_that_fill_several_passes(model_of):
    model = load_reference(model_of("llama"))
    for sequence in run(make_engine(model_of("llama")), make_sequences([600] * 8, max_tokens=2), 32)[::4]:
        assert_exact(model, sequence)


@pytest.mark.slow
def test_a_seed_decides_the_samples_whatever_else_is_in_the_batch_or_the_cache(model_of):
    sizes = [3, 9, 20, 20, 25]
    alone = [run(make_engine(model_of("llama")), [sequence])[0].completion for sequence in make_sequences(sizes)]
    assert len({tuple(completion) for completion in alone}) > 15
    roomy, cramped = make_engine(model_of("llama")), make_engine(model_of("llama"), seq_len=120, kv_cache_gb=1e-9)
    for engine, arrivals in ((roomy, 20), (roomy, 1), (cramped, 20)):
        assert [each.completion for each in run(engine, make_sequences(sizes)[::-1], arrivals)][::-1] == alone


def test_each_token_goes_through_the_model_once_and_a_shared_prefix_once_for_all(model_of):
    engine, sizes = make_engine(model_of("llama")), []
    engine._runner.model.get_input_embeddings().register_forward_hook(
        lambda _, args, out: sizes.append(args[0].numel())
    )
    sequences = run(engine, make_sequences([20, 30], max_tokens=9, stop=()), 8)
    prefixes = {tuple(each.tokens_from(0)[:end]) for each in sequences for end in range(1, len(each))}
    assert sizes[0] == 20 + 30 - 8 and len(sizes) == 9 and sum(sizes) == len(prefixes)


@pytest.mark.parametrize("kind", ["llama", "moe", "softcap"])
def test_running_sequences_go_on_with_new_weights_and_none_of_the_old_cache(model_of, tmp_path, kind):
    engine, sequences = make_engine(model_of(kind)), make_sequences([200], stop=())
    engine.waiting.extend(sequences)
    for _ in range(5):
        engine.step()
    engine.reload(str(make_model(tmp_path, kind, seed=1)))
    for sequence in run(engine, sequences, 0):
        assert_exact(load_reference(model_of(kind)), sequence, slice(5))
        assert_exact(load_reference(tmp_path), sequence, slice(5, None))


def test_layers_with_one_input_make_one_product_over_one_copy_of_their_weights(model_of, monkeypatch):
    engine, shapes = make_engine(model_of("llama")), []
    monkeypatch.setattr(FastestForm, "__call__", lambda _, rows, weight: shapes.append(weight.shape) or rows @ weight.T)
    run(engine, make_sequences([5], max_tokens=1), 4)
    assert shapes == [(32 + 16 + 16, 32), (32, 32), (48 + 48, 32), (32, 48)] * 2 + [(len(VOCAB), 32)]
    held = [*engine._runner.model.parameters(), *(block for each in engine._projections for block in each._blocks)]
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in held}
    assert sum(storages.values()) == 4 * load_reference(model_of("llama")).num_parameters()


def test_a_model_that_is_large_enough_to_try_each_form_is_exact_too(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 5000, "initializer_range": 0.05}
    folder = make_model(tmp_path, attention_bias=True, **sizes)
    for sequence in run(make_engine(folder), make_sequences([5, 30], max_tokens=12, stop=()), 8):
        assert_exact(load_reference(folder), sequence)


def test_an_adapter_may_replace_a_whole_layer_and_a_reload_drops_it(model_of, tmp_path):
    settings = peft.LoraConfig(target_modules=["k_proj"], modules_to_save=["up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load_reference(model_of("llama")), settings)
    for name, parameter in adapted.named_parameters():
        parameter.data *= 2 if "modules_to_save" in name else 1
    adapted.save_pretrained(tmp_path / "adapter")
    engine, [sequence, later, *_] = make_engine(model_of("llama")), make_sequences([5], max_tokens=3)
    engine.adapters.load("own", str(tmp_path / "adapter"))
    sequence.adapter = engine.adapters.names["own"]
    assert_exact(adapted, run(engine, [sequence])[0])
    engine.reload(str(make_model(tmp_path / "other", seed=1)))
    assert_exact(load_reference(tmp_path / "other"), run(engine, [later])[0])


def test_a_deterministic_run_times_no_product(model_of, monkeypatch):
    monkeypatch.setattr(FastestForm, "__call__", lambda *_: pytest.fail("its last digits would depend on a clock"))
    engine = Engine(Config(model={"name": str(model_of("llama")), "seq_len": 64}, deterministic=True))
    assert_exact(load_reference(model_of("llama")), run(engine, make_sequences([5], max_tokens=3))[0])


def test_a_reload_builds_no_second_model_and_keeps_no_file_in_use(tmp_path, monkeypatch):
    first, second = (make_model(tmp_path / str(seed), seed=seed) for seed in range(2))
    engine = make_engine(first)
    monkeypatch.setattr(reloading, "load_model", None)
    engine.reload(str(second))
    assert all(is_unused(folder / "model.safetensors") for folder in (first, second))
    assert_exact(load_reference(second), run(engine, make_sequences([5], max_tokens=3))[0])


@pytest.mark.parametrize("fault", ["cut short", "another size"])
def test_files_that_do_not_fit_leave_the_weights_as_they_were(model_of, tmp_path, fault):
    engine = make_engine(model_of("llama"))
    file = make_model(tmp_path, seed=1, intermediate_size=40 if fault == "another size" else 48) / "model.safetensors"
    if fault == "cut short":
        file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises((InputError, SafetensorError)):
        engine.reload(str(tmp_path))
    assert_exact(load_reference(model_of("llama")), run(engine, make_sequences([5], max_tokens=3))[0])


def draw(logits, size, temperature, **limits):
    streams = map(np.random.default_rng, range(size))
    return sample(logits, [0] * size, [Sequence([0], 1, temperature, frozenset(), each, **limits) for each in streams])


def test_samples_follow_the_distribution_at_the_temperature():
    logits, size = torch.randn(1, 23, generator=torch.Generator().manual_seed(0)), 20_000
    tokens, _ = draw(logits, size, 0.6)
    expected = (logits[0] / 0.6).softmax(0).numpy() * size
    assert draw(logits, 1, 0.0)[0] == [logits.argmax()]
    assert ((np.bincount(tokens, minlength=23) - expected) ** 2 / expected).sum() < 48.3  # chi-squared, p = 0.001


@pytest.mark.parametrize("vocab_size", [1, 2, 16, 17, 20, 23])
def test_a_greedy_draw_finds_the_likeliest_token_wherever_it_lies(vocab_size):
    logits = torch.rand(vocab_size, vocab_size, generator=torch.Generator().manual_seed(0)) + torch.eye(vocab_size)
    sequences = [Sequence([0], 1, 0.0, frozenset(), np.random.default_rng(row)) for row in range(vocab_size)]
    tokens, logprobs = sample(logits, list(range(vocab_size)), sequences)
    assert tokens == list(range(vocab_size))
    torch.testing.assert_close(torch.tensor(logprobs), logits.log_softmax(-1).diagonal())


@pytest.mark.parametrize(
    ("limits", "kept"), [({"top_k": 3}, {1, 2, 3}), ({"top_p": 0.6}, {1, 3}), ({"top_k": 2, "top_p": 0.55}, {1})]
)
def test_top_k_and_top_p_keep_the_likeliest_tokens(limits, kept):
    assert set(draw(torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log(), 200, 1.0, **limits)[0]) == kept


def test_when_not_all_fit_the_lowest_priority_starts_first(model_of):
    engine = make_engine(model_of("llama"), seq_len=50, kv_cache_gb=1e-9)
    sequences = make_sequences([10], stop=())
    for sequence, priority in zip(sequences, [2, 1, -1, 1], strict=True):
        sequence.priority = priority
    engine.waiting.extend(sequences)
    finished = [sequence for _ in range(4 * 30) for sequence in engine.step()]
    assert [sequences.index(sequence) for sequence in finished] == [2, 1, 3, 0]
