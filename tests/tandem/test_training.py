"""`tandem.train`, with its real processes."""

import asyncio
import functools
import threading

import datasets
import numpy as np
import pytest

import tandem
from orchestrator.monitor.report import config_differences
from shared.config.cli import to_toml
from shared.runtime.layout import RunFolder
from shared.runtime.usercode import load_callable
from tandem.audit import audit
from tandem.inputs import as_files
from tests.support.vision import picture


@pytest.mark.slow
def test_a_list_a_dataset_and_a_closure_train_inside_an_event_loop(project, server, capsys):
    letter = "a"

    def count(completions, answer, **_):
        return [each.count(letter) + number for each, number in zip(completions, answer, strict=True)]

    async def cell():
        return tandem.train(
            data=[{"prompt": str(number), "answer": np.int64(100)} for number in range(8)],
            eval_data=datasets.Dataset.from_list([{"prompt": "b", "answer": 200}]),
            reward=[count, {"function": lambda completion: 10, "weight": 2}],
            config=[project.config_path, "dr_grpo"],
            max_steps=2,
            inference={"urls": [server.url]},
            ckpt={"keep_best": "eval/default/reward"},
        )

    run = asyncio.run(cell())
    assert run.model == project.run.weights_at(2) and run.best.exists() and run.report.exists()
    assert [step["reward/mean"] // 10 for step in run.steps] == [12, 12] and run.steps[0]["grad_norm"] > 0
    assert [line["eval/default/reward"] // 10 for line in run.evaluations] == [22, 22]
    assert "step 2/2" in capsys.readouterr().out and not audit(run.folder).breaches
    with pytest.raises(tandem.InputError, match=r"holds an earlier run. Continue it with .*in Python, ckpt=\{"):
        tandem.train(config=project.config_path)


def test_a_function_keeps_its_name_until_it_or_a_variable_of_its_changes(tmp_path):
    def stored(source, **variables):
        exec(source, scope := {"__name__": "__main__", **variables})
        return as_files(scope["reward"], tmp_path)

    source = "def reward(completion): return completion.count(letter)"
    first = stored(source, letter="a")
    assert first == stored(f"\n\n{source}", letter="a") and load_callable(first)("banana") == 3
    assert len({first, stored(source, letter="n"), stored(f"{source} + 1", letter="a")}) == 3
    assert load_callable(as_files(functools.partial(round, ndigits=1), tmp_path))(0.26) == 0.3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": iter([])}, "env.0.data: should be a list, a Dataset or a path"),
        ({"data": [{"prompt": b"x"}]}, "item 0"),
        ({"data": ["x"], "reward": lambda lock=threading.Lock(): 0}, "cannot be sent to a worker"),  # noqa: B008
        ({"data": ["x"], "reward": "math", "max_step": 3}, "Did you mean max_steps"),
        ({"reward": "math"}, "go with `data`"),
        ({"train_dataset": ["x"]}, "is called `data`"),
        ({"learning_rate": 1e-5}, "Did you mean trainer.optim.lr"),
        ({"trainer.optim.lr": 1e-5, "output_dir": None, "eval": None}, "nested dicts"),
        ({"output_dir": 3}, "output_dir: should be a path"),
        ({"data": ["x"], "env": [{}]}, "env: should be a dict"),
        ({"config": ["dapo", {"max_steps": 1}]}, "names TOML files"),
        ({"config": 3}, "names TOML files"),
        ({"eval": True}, "eval: should be a dict"),
        ({"config": {"max_steps": 1}}, "names TOML files"),
        ({"config": None}, "model.name: required"),
        ({"data": ["x"], "reward": [lambda: 0, lambda: 1]}, "`function` and `name`"),
        ({"model": object()}, "save_pretrained"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(project, arguments, message):
    with pytest.raises(tandem.InputError, match=message):
        tandem.train(**{"config": project.config_path} | arguments)


def test_runs_on_the_same_inputs_do_not_differ_and_the_configs_evaluation_is_pointed_out(project, caplog, monkeypatch):
    def launch(config):
        RunFolder(config.output_dir).config.write_text(to_toml(config))

    monkeypatch.setattr("tandem.training._launch", launch)
    runs = [RunFolder(project.folder / name) for name in "ab"]
    for seed, run in enumerate(runs):
        tandem.train(data=["x"], reward=lambda: 0, config=project.config_path, output_dir=run.root, seed=seed)
    assert config_differences(runs) == {"seed": ["0", "1"]}
    assert "The evaluation keeps the config's own data and reward" in caplog.text
    with pytest.raises(tandem.InputError, match="no run folder"):
        tandem.Run(project.folder / "nope")


@pytest.mark.slow
def test_an_error_of_the_run_reaches_python_as_it_was_worded(project, server):
    with pytest.raises(tandem.InputError, match="--max-steps"):
        tandem.train(
            config=project.config_path,
            inference={"urls": [server.url]},
            env={"prompt_column": "--max-steps"},
            data=[{"prompt": "a"}],
            reward="math",
        )


@pytest.mark.slow
def test_a_relative_image_path_is_from_the_working_directory(project, vlm_of, monkeypatch):
    monkeypatch.chdir(project.folder)
    (project.folder / "cat.png").write_bytes(picture(0))
    rows = [{"prompt": "abc", "image": "cat.png", "answer": "a"}]
    run = tandem.train(
        vlm_of("qwen2_vl"),
        rows,
        eval_data=datasets.Dataset.from_list(rows),
        env={"image_column": "image"},
        supervised=True,
        max_steps=1,
    )
    assert run.steps[0]["grad_norm"] > 0 and [line["eval/default/failed"] for line in run.evaluations] == [0, 0]
