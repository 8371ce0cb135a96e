"""Datasets from a stand-in for the hub. They load in other processes, since `datasets` reads its variables once."""

import json
import os
import re
import subprocess
import sys
import zipfile

import datasets
import psutil
import pyarrow.parquet as pq
import pytest

import tandem
from tests.support.hub import TOKEN, Hub, write_card, write_repository
from tests.support.threads import trainer_thread, urls_flag
from tests.support.vision import picture

READER = """
import json, sys
from shared.runtime.processes import without_torch
without_torch()
from orchestrator.data.problems import read_problems
from orchestrator.data.prompts import Prompts
from shared.config.sources import load_config

for keys in json.load(sys.stdin):
    [env] = load_config([], [], {}, {"model": {"name": "m"}, "env": [keys | {"reward": "math"}]}).env
    try:
        conversations = [Prompts(env).conversation(row, Prompts(env).of(row)) for row in read_problems(env)]
        print(json.dumps(" ".join(each.messages[0]["content"] for each in conversations)))
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))
"""


def rows(*prompts):
    return [{"prompt": prompt, "answer": "7"} for prompt in prompts]


def prompts_in(rollouts):
    return {row["prompt"].removeprefix("<s>").removesuffix("\n:") for row in rollouts}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as hub:
        subsets = {"main": {"train": rows("a1", "a2", "a3", "a4"), "test": rows("b1")}, "hard": {"train": rows("c1")}}
        write_repository(hub.repositories / "us/sums", subsets)
        yield hub


def assert_read(hub, cases, **variables):
    """Each case has the keys of an env, and a pattern for its prompts or its error."""
    keys, env = json.dumps([keys for keys, _ in cases]), os.environ | hub.environ | variables
    done = subprocess.run([sys.executable, "-c", READER], input=keys, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = zip(cases, map(json.loads, done.stdout.splitlines()), strict=True)
    assert not [(keys, said) for (keys, pattern), said in found if not re.fullmatch(pattern, said, re.DOTALL)]


@pytest.mark.slow
def test_subsets_splits_slices_and_revisions_load_and_an_error_says_what_to_do(hub):
    write_repository(hub.repositories / "us/sums@v1.0", {"main": {"train": rows("old")}})
    write_repository(hub.repositories / "us/gated", {"default": {"train": rows("d1")}})
    hub.gated.add("us/gated")
    (bare := hub.repositories / "us/no-card.v2").mkdir()
    (bare / "train.jsonl").write_text(json.dumps({"prompt": "e1"}))
    (broken := hub.repositories / "us/broken").mkdir()
    (broken / "train.jsonl").write_text('{"prompt": "e1"}\n{"prompt": ')
    main, folder = {"data": "us/sums", "subset": "main"}, str(hub.repositories / "us/sums")
    cases = [
        (main, "a1 a2 a3 a4"),
        (main | {"subset": "hard"}, "c1"),
        (main | {"split": "test"}, "b1"),
        (main | {"split": "train[1:3]"}, "a2 a3"),
        (main | {"split": "train[:25%]+test"}, "a1 b1"),
        (main | {"data": "us/sums@v1.0"}, "old"),
        (main | {"data": "hf://datasets/us/sums@v1.0"}, "old"),
        (main | {"data": folder, "split": "train[-1:]"}, "a4"),
        ({"data": "us/no-card.v2"}, "e1"),
        ({"data": "us/sums"}, r"InputError: .*\['main', 'hard'\]\nChoose with `subset`."),
        (main | {"subset": "easy"}, r"InputError: .*'easy' not found.*'hard'.*`subset`."),
        (main | {"split": "dev"}, r"InputError: .*\['train', 'test'\].*`split`."),
        (main | {"data": "us/sums@v9"}, r"InputError: .*Revision 'v9' doesn't exist.*"),
        ({"data": "us/missing"}, r"InputError: .*us/missing is no file or folder.*doesn't exist.*HF_TOKEN."),
        ({"data": "us/gated"}, r"InputError: .*is a gated dataset.*HF_TOKEN."),
        ({"data": "us/broken"}, r"InputError: .*us/broken.*JSON parse error.*"),
    ]
    assert_read(hub, cases)
    assert_read(hub, [({"data": "us/gated"}, "d1"), (main, "a1 a2 a3 a4")], HF_TOKEN=TOKEN)
    offline = [({"data": "us/gated"}, "d1"), (main | {"data": "us/sums@v1.0"}, "InputError: .*cannot be reached.*")]
    assert_read(hub, offline, HF_HUB_OFFLINE="1")


@pytest.mark.slow
def test_a_hub_dataset_reads_its_own_images_and_no_local_file(hub, tmp_path):
    (private := tmp_path / "private.png").write_bytes(picture(0))
    (tmp_path / "private.jsonl").write_text(json.dumps({"prompt": "private"}))
    image, refused = datasets.Features(prompt=datasets.Value("string"), image=datasets.Image()), ".*no local file.*"
    cases = []

    def add(name, expected, **keys):
        (folder := hub.repositories / "us" / name).mkdir()
        cases.append(({"data": f"us/{name}", **keys}, expected))
        return folder

    for number, path in enumerate([str(private), "~/private.png", f"file://{private}", os.path.relpath(private)]):
        row = {"prompt": "a", "image": path}
        (add(f"path{number}", refused, image_column="image") / "train.jsonl").write_text(json.dumps(row))
    part = {"prompt": [{"role": "user", "content": [{"type": "image", "path": str(private)}]}]}
    (add("part", refused) / "train.jsonl").write_text(json.dumps(part))
    for name, cell, expected in [
        ("typed", {"path": str(private)}, refused),
        ("own", {"bytes": picture(1)}, "<image>a"),
    ]:
        table = datasets.Dataset.from_list([{"prompt": "a", "image": cell}], image).data.table
        pq.write_table(table, add(name, expected, image_column="image") / "train.parquet")
    files = [{"split": "train", "path": str(tmp_path / "private.jsonl")}]
    write_card(add("card", ".*don't belong to us/card.*"), configs=[{"config_name": "default", "data_files": files}])
    contents = {"1.png": picture(1), "2.png": picture(2)}
    contents["metadata.jsonl"] = "".join(json.dumps({"prompt": "a", "file_name": n}) + "\n" for n in contents).encode()
    folder = add("imagefolder", "<image>a <image>a", image_column="image")
    with zipfile.ZipFile(add("archive", "<image>a <image>a", image_column="image") / "train.zip", "w") as archive:
        for name, content in contents.items():
            (folder / name).write_bytes(content)
            archive.writestr(name, content)
    cases.append(({"data": str(hub.repositories / "us/path0"), "image_column": "image"}, "<image>a"))  # local data may
    assert_read(hub, cases, HOME=str(tmp_path))


@pytest.fixture
def on_hub(project, hub, monkeypatch):
    project.configure(data="us/sums", subset="main")
    for name, value in hub.environ.items():
        monkeypatch.setenv(name, value)


@pytest.mark.usefixtures("on_hub")
class TestCommands:
    """`rl` has its turn in `tests/test_configs.py`."""

    def test_check(self, project, command, hub):
        flags = f"--eval.env.0.data {hub.repositories}/us/sums"
        output = command("tandem", args=["check", *project.args(flags)]).succeeds().output
        assert "4 problems from us/sums" in output and f"1 problems from {hub.repositories}/us/sums" in output

    @pytest.mark.slow
    def test_eval(self, project, command, server):
        output = command("tandem", args=["eval", *project.args(urls_flag(server))]).succeeds().output
        [path] = (project.folder / "run-eval").rglob("*.parquet")
        assert "eval/letters/reward" in output and prompts_in(pq.read_table(path).to_pylist()) == {"b1"}

    @pytest.mark.slow
    def test_the_orchestrator_still_loads_no_torch(self, project, command, server):
        flags = f"{urls_flag(server)} --max-steps 9999"
        with trainer_thread(project.config(flags)):
            orchestrator = command("orchestrator", flags)
            orchestrator.wait_for("step 1/")
            libraries = " ".join(each.path for each in psutil.Process(orchestrator.process.pid).memory_maps())
            orchestrator.process.terminate()
            orchestrator.wait()
        assert "libarrow" in libraries and "libtorch" not in libraries
        assert prompts_in(project.rollouts()) == {"a1", "a2", "a3", "a4"}

    @pytest.mark.slow
    def test_sft(self, project, command):
        flags = f"--model.name {project.config().model.name} --output-dir run --env.0.data us/sums --env.0.subset main"
        command("sft", args=[*flags.split(), "--groups-per-step=2"]).succeeds()
        assert len(project.steps()) == 2

    @pytest.mark.slow
    def test_train(self, project, server):
        keys = {"env": {"subset": "hard"}, "inference": {"urls": [server.url]}, "eval": {"env": []}}
        tandem.train(data="us/sums", reward="exact_match", config=project.config_path, max_steps=1, **keys)
        assert prompts_in(project.rollouts()) == {"c1"}
