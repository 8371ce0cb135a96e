import gzip
import hashlib
import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from orchestrator.data.files import MAX_BYTES, MAX_ROW_BYTES
from orchestrator.data.problems import read_problems
from shared.config import EnvConfig
from shared.errors import InputError
from tests.tandem.test_check import check

INPUTS = Path(__file__).parents[2] / "inputs"
ROWS = [{"prompt": 'Say "thé", then\nstop; ok', "answer": "007"}, {"prompt": "b", "answer": "NA"}]
CELL = '"Say ""thé"", then\nstop; ok"'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


def read(path, default_split="train", **keys):
    return list(read_problems(EnvConfig(data=str(path), reward="math", **keys), default_split))


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("A.NDJSON", f"\n{LINES}\n  \n"),
        ("lines.json", LINES),
        ("list.json", json.dumps(ROWS, indent=2)),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        ("columns.json", json.dumps(COLUMNS)),
        ("pandas.json", json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()})),
        ("split.json", json.dumps({"columns": list(COLUMNS), "data": [list(row.values()) for row in ROWS]})),
        ("by-id.json", json.dumps(dict(zip("xy", ROWS, strict=True)))),
        ("a.csv", f"prompt,answer\n{CELL},007\nb,NA"),
        ("a.tsv", f"prompt\tanswer\n{CELL}\t007\nb\tNA\n"),
        ("excel.csv", f"sep=;\nprompt;answer;\n{CELL};007;\n;;\nb;NA;\n"),
        ("title.csv", f"Spring quiz, part 1,\n\nprompt,answer\n{CELL},007\nprompt,answer\nb,NA\n"),
        ("index.csv", f",prompt,answer\n0,{CELL},007\n1,b,NA\n"),
        ("typed.csv", f"prompt, answer\n{CELL}, 007\nb, NA\n"),
    ],
)
def test_the_same_rows_however_they_were_saved(tmp_path, name, text, windows):
    content = ("\ufeff" + text.replace("\n", "\r\n") if windows else text).encode()
    (tmp_path / name).write_bytes(content)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    assert read(tmp_path / name) == read(tmp_path / f"{name}.gz") == ROWS


def test_values_and_the_fingerprint_are_those_of_pythons_json(tmp_path):
    values = [
        "NaN",
        "-Infinity",
        "1e999",
        "1E16",
        "-0.0",
        "0.1234567890123456789",
        str(10**30),
        '"\\ud83d é\x7f"',
        "null",
        *map(str, range(70)),  # rows are written as JSON several at a time, with a mark between them
        '1, "tandemRow7f3a", 2',
    ]
    lines = [f'{{"prompt": "a",  "x": 1, "x":[{value}]}}' for value in values]
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    problems, expected = read_problems(EnvConfig(data=str(path))), [json.dumps(json.loads(line)) for line in lines]
    assert list(map(json.dumps, problems)) == [json.dumps(problems[index]) for index in range(len(lines))] == expected
    assert problems.fingerprint == hashlib.sha256("".join(expected).encode()).hexdigest()


def test_parquet_saved_datasets_and_folders(tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "a.parquet")
    whole = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=whole, test=whole.select([1])).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == read(tmp_path / "saved" / "train") == ROWS
    assert read(tmp_path / "saved", "test") == ROWS[1:]
    with pytest.raises(InputError, match=r"no split 'dev'. It has \['test', 'train'\]"):
        read(tmp_path / "saved", split="dev")
    with pytest.raises(InputError, match="no subsets or splits"):
        read(tmp_path / "a.parquet", split="test")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "README.md").write_text("my notes")
    for name in ("train-1", "train-2", "testing"):
        (tmp_path / "folder" / f"{name}.csv").write_text(f"prompt,answer\n{name},007")
    assert read(tmp_path / "folder") == [{"prompt": f"train-{index}", "answer": "007"} for index in (1, 2)]
    (tmp_path / "folder" / "more.csv").touch()
    with pytest.raises(InputError, match=r"more\.csv does not tell its split"):
        read(tmp_path / "folder")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt,answer\nWell, what?,2\n", "line 2: its 3 cells do not fit"),
        ("a.csv", b"prompt,answer\na,1\nb\n", "line 3: its 1 cells do not fit"),
        ("a.csv", b'prompt,answer\n"a,1\nb,2\n', "line 2: unexpected end of data"),
        ("a.csv", b"prompt,answer,answer\na,1,2\n", "two columns are named 'answer'"),
        ("a.csv", "prompt\nthé".encode("cp1252"), "save it as UTF-8"),
        ("a.tsv", "prompt\na".encode("utf-16-le"), "save it as UTF-8"),
        ("a.csv", b"prompt,answer\n", "holds no problems"),
        ("a.json", b'[{"prompt": "a"},\n]', "line 2: not valid JSON"),
        ("a.json", b'["a"]', "row 1: should be an object"),
        ("a.jsonl", b"[" * 100_000, "cannot be read"),
        ("a.parquet", b"version https://git-lfs", "cannot be read as parquet"),
        ("a.tsv", b'prompt\tanswer\n"a\t1\n3"\t2\n', "line 2: a quote seems to swallow"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}).encode(), "several lists of rows"),
        ("a.txt", "a cat".encode("utf-16"), "save it as UTF-8"),
        ("a.txt", LINES.encode(), "name it .csv, .tsv or .jsonl"),
        ("a.txt", b"\nPrompt\tanswer\na cat\t1", "name it .csv, .tsv or .jsonl"),
        ("a.txt", b"\n \n", "holds no problems"),
        ("a.xlsx", b"PK", "must be a file that ends in"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_each_line_of_a_text_file_is_a_prompt(tmp_path, end):
    prompts = ["prompt engineers, at work", '"Thé" on a sign, "open', "007", "# a\u2028b", '{"subject": "a cat"}']
    lines = ["", prompts[0], f" {prompts[1]}\t", "  ", *prompts[2:]]
    (tmp_path / "a.txt").write_bytes(end.join(lines).encode("utf-8-sig"))
    assert read(tmp_path / "a.txt") == [{"prompt": each} for each in prompts]


def test_text_files_are_a_folders_data_only_as_its_splits(tmp_path):
    (tmp_path / "LICENSE.txt").write_text("All rights reserved")
    with pytest.raises(InputError, match="has no data files"):
        read(tmp_path)
    (tmp_path / "LICENSE.txt").unlink()
    for split in ("train", "test"):
        (tmp_path / f"{split}.txt").write_text(f"a {split}\n")
    assert (read(tmp_path), read(tmp_path, "test")) == ([{"prompt": "a train"}], [{"prompt": "a test"}])
    (tmp_path / "train_metadata.jsonl").write_text(LINES)
    assert read(tmp_path) == ROWS


@pytest.mark.parametrize(("size", "message"), [(MAX_BYTES + 1, "4096 MiB"), (MAX_ROW_BYTES * 9, "line 1, is over")])
def test_limits(tmp_path, size, message):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.truncate(size)  # sparse
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("excel-semicolons.csv", ["2,5", "thé"]),
        ("answers-stay-text.csv", ["007", "NA", "None", "1.50"]),
        ("title-row.csv", ["2", "4"]),
        ("mixed-answers.jsonl", [7, "007", [7], {"x": 1}, "2024-01-02"]),
        ("chat.jsonl", ["=1+1"]),
        ("broken-line.jsonl", "broken-line.jsonl, line 2"),
        ("other-columns.jsonl", r"\['question', 'solution'\].*prompt_column and answer_column"),
    ],
)
def test_the_sample_inputs_reach_the_reward(project, train, name, answers):
    project.set_reward("def many_a(answer, completion): print('saw', repr(answer)); return len(completion)")
    flags = f"--env.0.data {INPUTS / name} --eval.env [] --groups-per-step 5 --max-steps 1"
    if isinstance(answers, str):
        with pytest.raises(InputError, match=answers):
            train(flags)
    else:
        train(f"{flags} --env.0.max-concurrent-calls 1")
        assert set(project.run.log("rewards").read_text().splitlines()) == {f"saw {each!r}" for each in answers}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["saved", "a.parquet"])
def test_a_reward_gets_images_and_bytes_and_the_run_resumes(project, train, source):
    images = [Image.new("RGB", (2 + index, 3), (index, 0, 0)) for index in range(4)]
    columns = {"prompt": list("abcd"), "image": images, "more": [[each] for each in images], "raw": [b"\xff"] * 4}
    dataset = datasets.Dataset.from_dict(columns).cast_column("more", datasets.List(datasets.Image()))
    (dataset.save_to_disk if source == "saved" else dataset.to_parquet)(project.folder / source)
    project.set_reward("def many_a(image, more, raw): return image.getpixel((0, 0))[0] + more[0].height * raw[0]")
    flags = f"--env.0.data {project.folder / source} --eval.env []"
    train(f"{flags} --max-steps 1")
    train(f"{flags} --max-steps 2 --ckpt.resume-step 1")
    assert {(row["problem_id"], row["reward"]) for row in project.rollouts()} == {(n, n + 3 * 255) for n in range(4)}


def test_tidying_a_row_leaves_the_fingerprint_that_earlier_checkpoints_hold(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "a", "name": None}], "raw": b"\0", "info": {"a": None, "b": 1}}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    problems = read_problems(EnvConfig(data=str(tmp_path / "a.parquet"), reward="math"))
    assert problems.fingerprint == hashlib.sha256(json.dumps(rows[0], default=str).encode()).hexdigest()
    assert (problems[0]["prompt"], problems[0]["info"]) == ([{"role": "user", "content": "a"}], {"a": None, "b": 1})


def test_a_folder_has_splits_of_any_name_and_its_hidden_folders_are_not_data(tmp_path):
    (tmp_path / ".ipynb_checkpoints").mkdir()
    for name in ("easy", "hard", "train_sft", ".ipynb_checkpoints/hard-checkpoint"):
        (tmp_path / f"{name}.csv").write_text(f"prompt,answer\n{name},1")
    for split in ("hard", "train_sft"):
        assert read(tmp_path, split=split) == [{"prompt": split, "answer": "1"}]


@pytest.mark.parametrize(("train", "held_out"), [("all", "all"), ("all", "all/b.csv"), ("saved", "all/../saved")])
def test_a_folder_with_no_splits_cannot_be_both_trained_on_and_held_out(project, train, held_out):
    (project.folder / "all").mkdir()
    for name in "ab":
        (project.folder / "all" / f"{name}.csv").write_text(f"prompt,answer\n{name},1")
    datasets.Dataset.from_list(ROWS).save_to_disk(project.folder / "saved")
    flags = f"--env.0.data {project.folder / train} --eval.env.0.data {project.folder / held_out}"
    with pytest.raises(InputError, match="would be scored on rows that env letters trains on"):
        check(project, flags)
    flags = f"--env.0.data {project.folder}/all/a.csv --eval.env.0.data {project.folder}/all/b.csv"
    assert not check(project, flags)[0].faults
