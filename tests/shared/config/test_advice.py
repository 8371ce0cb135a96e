import pytest

from shared.config.advice import FROM_PYTHON_VARIABLE, setting


@pytest.mark.parametrize(
    ("advised", "flag", "argument"),
    [
        (("ckpt.resume_step", "latest"), "--ckpt.resume-step latest", 'ckpt={"resume_step": "latest"}'),
        (("buffer.from_scratch", True), "--buffer.from-scratch", 'buffer={"from_scratch": True}'),
        (("max_steps",), "--max-steps", "max_steps"),
    ],
)
def test_a_setting_is_spelt_as_the_user_would_type_it(monkeypatch, advised, flag, argument):
    assert setting(*advised) == flag
    monkeypatch.setenv(FROM_PYTHON_VARIABLE, "1")
    assert setting(*advised) == argument
