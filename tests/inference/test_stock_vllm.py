import sys

import pytest

from inference.stock_vllm import find_vllm, serve_arguments, serve_environment
from shared.config import InferenceConfig
from shared.errors import InputError


def test_the_flags_for_a_shared_gpu(project):
    flags = '--model.lora.rank 20 --model.overrides.rope-parameters.rope-theta 5.0 --inference.vllm-args ["--seed=1"]'
    arguments = serve_arguments(project.config(flags), has_gpu=True, is_colocated=True)
    wanted = ["--host=127.0.0.1", "--dtype=bfloat16", "--enable-sleep-mode", "--max-lora-rank=32", "--max-model-len=64"]
    assert set(wanted) < set(arguments) and arguments[-1] == "--seed=1" and "--enforce-eager" not in arguments
    assert '--hf-overrides={"rope_parameters": {"rope_theta": 5.0, "rope_type": "default"}}' in arguments


def test_usage_statistics_stay_off_and_the_key_stays_out_of_the_arguments(project, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    monkeypatch.setenv("TANDEM_API_KEY", "sesame")
    environment = serve_environment(project.config(), has_gpu=True)
    assert (environment["VLLM_NO_USAGE_STATS"], environment["VLLM_API_KEY"]) == ("1", "sesame")
    assert "sesame" not in str(serve_arguments(project.config(), has_gpu=True, is_colocated=False))


def test_auto_takes_vllm_only_where_it_is_installed_and_has_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert find_vllm(InferenceConfig(), has_gpu=True) is None
    with pytest.raises(InputError, match="--extra vllm"):
        find_vllm(InferenceConfig(backend="vllm"), has_gpu=True)
    (tmp_path / "vllm").touch(0o755)
    assert str(find_vllm(InferenceConfig(), has_gpu=True)) == str(tmp_path / "vllm")
    assert find_vllm(InferenceConfig(), has_gpu=False) is None
