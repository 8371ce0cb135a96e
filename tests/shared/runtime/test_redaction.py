import pytest
import tomli_w

from shared.config.cli import parse
from shared.errors import InputError, describe
from shared.runtime.logs import log, printable
from shared.runtime.redaction import HIDDEN, hide, redacted, remember

TOKEN = "9fK2mQ7xLp0Zr5Tw8Vb3"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"api_key": "opensesame"}, {"api_key": "*"}),
        ({"db": {"clientSecret": "abc", "user": "me"}}, {"db": {"clientSecret": "*", "user": "me"}}),
        (
            {"headers": {"Authorization": "Basic bWU6cHc=", "X-Api-Key": "k"}},
            {"headers": dict.fromkeys(["Authorization", "X-Api-Key"], "*")},
        ),
        ({"judge_key": "Zx81-aa02", "tokens": ["Zx81-aa03"]}, {"judge_key": "*", "tokens": ["*"]}),
        ({"OPENAI_KEY_PROD": TOKEN, "token": "qwkjhzmxnvbt"}, {"OPENAI_KEY_PROD": "*", "token": "*"}),
        ({"credentials": {"value": "abc"}, "password": 83920174}, {"credentials": {"value": "*"}, "password": "*"}),
        ({"anything": f"sk-{TOKEN}"}, {"anything": "*"}),
        ("https://me:p@ss/word@host:8000/v1", "https://*@host:8000/v1"),
        (f"postgres://{TOKEN}@host/db", "postgres://*@host/db"),
        (
            f"https://host/v1?api-version=2024-10-21&key=abc&x={TOKEN}",
            "https://host/v1?api-version=2024-10-21&key=*&x=*",
        ),
        (f"https://host/hooks/{TOKEN}/grade", "https://host/hooks/*/grade"),
        (["--hf-token", "abc", "--api-key=def", "--seed", "1"], ["--hf-token", "*", "--api-key=*", "--seed", "1"]),
        ("host=db password=swordfish port=5", "host=db password=* port=5"),
        (f'{{"token": "{TOKEN}"}}', '{"token": "*"}'),
    ],
)
def test_a_secret_is_taken_out_of_settings(settings, expected):
    assert str(once := redacted(settings)) == str(expected).replace("*", HIDDEN) and redacted(once) == once


@pytest.mark.parametrize(
    "settings",
    [
        {"answer_key": "ground_truth", "key": "label_2", "eos_token": "<|im_end|>", "max_tokens": 5},
        {"answer_key": "solution1", "label_key": "groundTruth", "stop_token": "END_OF_TURN", "api_key": "EMPTY"},
        {"api_key_variable": "JUDGE_KEY", "tokenizer": "Qwen/Qwen3-0.6B", "system_prompt": "The secret: guess it."},
        ["http://127.0.0.1:8000/@me", "ssh://git@host/repo", f"https://host/resolve/{'a1' * 20}/sk-learn-notes.txt"],
        ["sh", "-c", 'curl -H "Authorization: Bearer $OPENAI_API_KEY"', "--api-key", "$OPENAI_API_KEY"],
        ["python", "-c", "OpenAI(api_key=os.environ['OPENAI_API_KEY'])"],
    ],
)
def test_what_only_resembles_a_secret_stays(settings):
    assert redacted(settings) == settings


def test_messages_hide_the_secrets_of_the_config_and_of_the_variables(monkeypatch, caplog):
    monkeypatch.setenv("GRADER_TOKEN", "from-a-variable-1")
    monkeypatch.setenv("JUDGE", "of-the-judge-2")
    remember({"args": {"api_key_variable": "JUDGE", "password": "marmalade", "url": "http://me:b%40d-luck-7@host"}})
    said = "marmalade, marmalades, b@d-luck-7, from-a-variable-1, of-the-judge-2, http://a:b@c/d"
    expected = "*, marmalades, *, *, *, http://*@c/d".replace("*", HIDDEN)
    log.warning("%s", said)
    assert hide(said) == printable(said) == caplog.messages[0] == expected


def config_with(tmp_path, environ=None, flags=(), **env):
    tables = {"model": {"name": "/model"}, "env": [{"data": "/d.jsonl", "reward": "math"} | env]}
    (tmp_path / "config.toml").write_text(tomli_w.dumps(tables))
    return parse([f"@{tmp_path}/config.toml", *flags], environ or {})


def test_a_saved_config_names_the_variable_that_gives_its_secret_back(tmp_path):
    reward, variable = {"function": "judge", "args": {"api_key": HIDDEN}}, "TANDEM_ENV_0_REWARD_0_ARGS_API_KEY_SECRET"
    with pytest.raises(InputError, match=rf"env.0.reward.0.args.api_key: .*{variable}"):
        config_with(tmp_path, reward=reward)
    assert config_with(tmp_path, {variable: "again-123"}, reward=reward).env[0].reward[0].args["api_key"] == "again-123"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "openenv:http://127.0.0.1:1", "data_args": {"hf_token": TOKEN}}, "saved with every problem"),
        ({"flags": ["--env.0.reward.0.args", '{api_key = "Zx81-bb04"']}, "not a TOML list or table"),
    ],
)
def test_a_secret_that_would_leak_is_refused_and_not_quoted(tmp_path, settings, message):
    with pytest.raises(InputError, match=message) as caught:
        config_with(tmp_path, **settings)
    assert TOKEN not in describe(caught.value) and "Zx81" not in describe(caught.value)
