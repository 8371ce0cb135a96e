"""No secret reaches a file, a log or the terminal, and a run that has some can still be resumed and evaluated."""

import base64
import functools
import json

import pytest
from aiohttp import web

from shared.errors import InputError
from shared.runtime.redaction import HIDDEN
from tandem.inputs import as_files

KEY, PASSWORD, VARIABLE = "Qw7-judge-93kd", "marma%40lade", "tok-of-a-variable-55"
SECRETS = [KEY, PASSWORD, "marma@lade", VARIABLE]
REWARD = f"""
import os

def many_a(completion, api_key):
    assert api_key.startswith({KEY[:4]!r})
    print("calling with", api_key, os.environ["GRADER_TOKEN"])
    if completion.startswith(tuple("bc1")):
        raise ValueError(f"the key {{api_key}} may not grade this")
    return completion.count("a") / 6 + len(set(completion)) / 1000
"""


@pytest.mark.slow
def test_secrets_stay_out_of_all_that_a_run_leaves(project, server, command):
    async def basic_login(request, body, handler):
        is_right = request.headers["Authorization"] == f"Basic {base64.b64encode(b'me:marma@lade').decode()}"
        return await handler(request) if is_right else web.Response(status=401)

    server.hook, url = basic_login, server.url.replace("//", f"//me:{PASSWORD}@")
    project.set_reward(REWARD)
    project.configure(reward={"function": "rewards.py:many_a", "args": {"api_key": KEY}})
    env = {name: str(project.folder) for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    env |= {"GRADER_TOKEN": VARIABLE, "WANDB_ERROR_REPORTING": "false"}
    flags = f'--inference.urls ["{url}"] --log.wandb.mode offline --log.tensorboard --max-steps 2'
    command("rl", flags, env).succeeds()
    assert any(HIDDEN in (row["failure"] or "") for row in project.rollouts())
    assert f"calling with {HIDDEN} {HIDDEN}" in project.run.log("rewards").read_text()

    saved = ["@", str(project.run.config)]
    refused = command("tandem", args=["eval", *saved])
    wanted = {
        "TANDEM_ENV_0_REWARD_0_ARGS_API_KEY_SECRET": KEY + "-renewed",
        "TANDEM_EVAL_ENV_0_REWARD_0_ARGS_API_KEY_SECRET": KEY + "-renewed",
        "TANDEM_INFERENCE_URLS_0_SECRET": url,
    }
    assert refused.wait() == 2 and all(name in refused.output for name in wanted)
    resume = [*saved, "--ckpt.resume-step", "latest", "--max-steps", "3"]
    command("orchestrator", args=[*resume, "--dry-run"], env=env | wanted).succeeds()
    resumed = command("rl", args=resume, env=env | wanted).succeeds()
    assert len({line["setup"] for line in project.steps()}) == 1 and len(project.steps()) == 3
    assert "args.api_key" not in resumed.output
    weights = ["--weights", str(project.run.weights_at(3))]
    assert (
        "eval/letters/reward" in command("tandem", args=["eval", *saved, *weights], env=env | wanted).succeeds().output
    )

    files = [path for path in project.folder.rglob("*") if path.is_file() and path != project.config_path]
    assert {"report.html", "manifest.json", "config.toml"} <= {path.name for path in files}
    assert {".wandb", ".parquet", ".txt"} <= {path.suffix for path in files}
    assert not [(path, secret) for path in files for secret in SECRETS if secret.encode() in path.read_bytes()]
    assert KEY not in json.dumps(project.rollouts(), default=str)  # Parquet is compressed


def test_a_function_that_holds_a_key_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", VARIABLE)
    with pytest.raises(InputError, match=r"reward: .* holds a secret key") as caught:
        as_files({"reward": functools.partial(lambda completion, token: 0, token=VARIABLE)}, tmp_path)
    assert VARIABLE not in str(caught.value) and not list(tmp_path.iterdir())
