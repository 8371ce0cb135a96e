"""The recipes that users copy."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data.problems import read_problems
from shared.config.cli import parse
from shared.errors import InputError
from shared.runtime.usercode import load_callable

CONFIGS = Path(__file__).parent.parent / "configs"


@pytest.mark.parametrize(
    ("recipe", "completion", "answer", "finish_reason", "reward"),
    [
        ("quickstart", "22 + 3 = 25.", "25", "stop", 1),
        ("quickstart", "22 + 3 = 25", "25", "length", 0),
        ("quickstart", "25 - 3 = 22", "25", "stop", 0),
        ("quickstart", "no idea", "25", "stop", 0),
    ],
)
def test_the_rewards(recipe, completion, answer, finish_reason, reward):
    [env] = parse([f"@{CONFIGS}/{recipe}.toml"], {}).env
    assert load_callable(env.reward[0].function)(completion, answer, finish_reason) == reward


@pytest.mark.parametrize("recipe", sorted(CONFIGS.rglob("*.toml")), ids=lambda path: path.stem)
def test_every_recipe_parses_and_its_code_loads(recipe):
    config = parse([f"@{recipe}"], {})
    for env in (*config.env, *config.eval.env):
        specs = [env.environment, *env.tools, *(reward.function for reward in env.reward)]
        assert all(callable(load_callable(spec)) for spec in specs if spec and ".py:" in spec)
        assert "/" in env.data and (Path(env.data).exists() or not Path(env.data).is_absolute())


def test_the_gsm8k_recipe_reads_a_subset_and_split_of_a_dataset_repository(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n"
    (tmp_path / "gsm8k").mkdir()
    for split in ("train", "test"):
        pq.write_table(pa.table({"question": [split], "answer": ["007"]}), tmp_path / "gsm8k" / f"{split}.parquet")
        card += f"  - split: {split}\n    path: {split}.parquet\n"
    (tmp_path / "gsm8k" / "README.md").write_text(card + "---\n")
    [env] = parse([f"@{CONFIGS}/gsm8k.toml", "--eval.env.0.data", str(tmp_path / "gsm8k")], {}).eval.env
    assert list(read_problems(env)) == [{"question": "test", "answer": "007"}]
    with pytest.raises(InputError, match=r"does not load as a dataset.*other"):
        read_problems(env.model_copy(update={"subset": "other"}))
