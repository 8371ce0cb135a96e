import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shared.errors import InputError
from tandem.starter import write_starter
from tests.support.processes import Command

ROOT = Path(__file__).parents[2]


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "rewards.py").write_text("mine")
    with pytest.raises(InputError, match=r"already has rewards\.py"):
        write_starter(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("rewards.py", "mine")]


def test_no_held_out_sum_is_trained_on_in_either_order(tmp_path):
    write_starter(tmp_path)
    train, held_out = (
        {frozenset(terms) for terms in re.findall(r"(\d+) \+ (\d+)", (tmp_path / name).read_text())}
        for name in ("train.jsonl", "test.jsonl")
    )
    assert len(train) > 300 and len(held_out) > 50 and not train & held_out


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="builds with uv")
def test_a_wheel_writes_a_task_and_trains_on_it_with_no_checkout(tmp_path, model_of):
    site = tmp_path / "site"
    subprocess.run(["uv", "build", "--quiet", "--offline", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, site, "zip")
    sources = [path for path in (ROOT / "src").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert not [path for path in sources if not (site / path.relative_to(ROOT / "src")).exists()]
    env = {"PYTHONPATH": str(site)}
    where = subprocess.check_output([sys.executable, "-c", "import tandem; print(tandem.__file__)"], env=env, text=True)
    assert where.startswith(str(site)) and list(site.glob("*.dist-info/licenses/LICENSE"))
    Command("tandem", ["init", "task"], tmp_path, env).succeeds()
    flags = ["@config.toml", "@dr_grpo", f"--model.name={model_of('llama')}", "--max-steps=2"]
    (tmp_path / "task" / "length.py").write_text("def length(completion):\n    return len(completion)\n")
    flags.append("--env.0.reward=length.py:length")  # a random model earns nothing from the task's own reward
    output = Command("rl", flags, tmp_path / "task", env).succeeds().output
    last = [line.partition(" ")[2] for line in output.splitlines()[-3:]]
    run = tmp_path / "task" / "outputs" / "run"
    assert last[:2] == [f"The report is {run}/report.html", f"The trained model is in {run}/weights/step_2"]
    assert "--ckpt.resume-step latest" in last[2] and (run / "report.html").exists()
