import os
import subprocess
import sys

import pytest

from inference.stock_vllm import check_vllm_can_start, find_vllm, serve_arguments, serve_environment
from shared.config import InferenceConfig
from shared.errors import InputError
from shared.runtime.placement import Gpu

H100, T4 = Gpu(80 << 30, 9.0), Gpu(15 << 30, 7.5)


def test_the_flags_for_a_shared_gpu(project):
    flags = '--model.lora.rank 20 --model.overrides.rope-parameters.rope-theta 5.0 --inference.vllm-args ["--seed=1"]'
    arguments = serve_arguments(project.config(flags), H100, is_colocated=True)
    wanted = ["--host=127.0.0.1", "--dtype=bfloat16", "--enable-sleep-mode", "--max-lora-rank=32", "--max-model-len=64"]
    assert set(wanted) < set(arguments) and arguments[-1] == "--seed=1" and "--enforce-eager" not in arguments
    assert '--hf-overrides={"rope_parameters": {"rope_theta": 5.0, "rope_type": "default"}}' in arguments


def test_usage_statistics_stay_off_and_the_key_stays_out_of_the_arguments(project, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    monkeypatch.setenv("TANDEM_API_KEY", "sesame")
    environment = serve_environment(project.config(), has_gpu=True)
    assert (environment["VLLM_NO_USAGE_STATS"], environment["VLLM_API_KEY"]) == ("1", "sesame")
    assert "sesame" not in str(serve_arguments(project.config(), H100, is_colocated=False))


def test_auto_takes_vllm_only_where_it_is_installed_and_has_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert find_vllm(InferenceConfig(), has_gpu=True) is None
    with pytest.raises(InputError, match="--extra vllm"):
        find_vllm(InferenceConfig(backend="vllm"), has_gpu=True)
    (tmp_path / "vllm").touch(0o755)
    assert str(find_vllm(InferenceConfig(), has_gpu=True)) == str(tmp_path / "vllm")
    assert find_vllm(InferenceConfig(), has_gpu=False) is None


@pytest.mark.parametrize(
    ("gpu", "flags", "dtype"),
    [
        (T4, "", "float32"),
        (T4, "--model.lora", "float16"),
        (H100, "--model.lora", "bfloat16"),
        (None, "--model.lora", "float32"),
    ],
)
def test_the_type_suits_the_gpu_and_its_lora_kernels(project, gpu, flags, dtype):
    assert f"--dtype={dtype}" in serve_arguments(project.config(flags), gpu, is_colocated=False)


@pytest.mark.parametrize(
    ("gpu", "flags", "message"),
    [
        (T4, "--model.dtype bfloat16", "capability 7.5 has no bfloat16"),
        (H100, "--model.dtype float32 --model.lora", "in float32"),
    ],
)
def test_a_type_that_vllm_would_die_of_is_refused(project, gpu, flags, message):
    with pytest.raises(InputError, match=message):
        serve_arguments(project.config(flags), gpu, is_colocated=False)


@pytest.mark.parametrize("kind", ["moe", "sinks", "hybrid moe"])
def test_an_adapter_of_experts_gets_its_format_and_its_doubled_rank(project, model_of, kind):
    arguments = serve_arguments(project.config(f"--model.name {model_of(kind)} --model.lora"), H100, is_colocated=False)
    assert {"--enable-mixed-moe-lora-format", "--max-lora-rank=32"} < set(arguments)


@pytest.mark.parametrize("module", ["tandem.launcher", "inference.__main__"])
@pytest.mark.parametrize(
    ("kind", "message"),
    [("gemma3", 'refuses for gemma3_text. Set inference.backend = "embedded"'), ("llama", "needs a C compiler")],
)
def test_on_a_bare_t4_a_command_stops_before_vllm_starts(project, model_of, module, kind, message):
    (programs := project.folder / "bin").mkdir()
    for name, line in {"nvidia-smi": "echo '0, GPU-aa11, 15360, 7.5'", "vllm": "exit 77"}.items():
        (programs / name).write_text(f"#!/bin/sh\n{line}\n")
        (programs / name).chmod(0o755)
    main = f"import sys; sys.executable = '{programs}/python'; from {module} import main; main()"
    args = project.args(f"--model.name {model_of(kind)} --model.lora")
    env = {key: value for key, value in os.environ.items() if key != "CC"}
    env |= {"PATH": str(programs), "CUDA_VISIBLE_DEVICES": "0"}
    done = subprocess.run([sys.executable, "-c", main, *args], env=env, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stdout + done.stderr


def test_the_compiler_is_the_one_that_triton_would_take(project, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(InputError, match="there is no no-such-compiler"):
        check_vllm_can_start(project.config(), H100)
    check_vllm_can_start(project.config(), None)
    monkeypatch.setenv("CC", sys.executable)
    check_vllm_can_start(project.config(), H100)
