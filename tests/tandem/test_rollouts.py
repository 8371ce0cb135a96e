import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from shared.errors import InputError
from tandem.rollouts import Filters, count_rollouts, show_rollouts
from tests.orchestrator.monitor.test_report import HOSTILE, SHOWN
from tests.support.written_runs import SHOWN_MARKUP, hacked_run


@pytest.mark.slow
def test_filters_choose_the_groups_and_text_stays_text(project, train, capsys, command):
    project.write_data("train.jsonl", [{"prompt": HOSTILE, "answer": index} for index in range(9)])
    project.set_reward("def many_a(answer, completion): return len(completion) if answer else None")
    train("--max-steps 3 --eval.env []")

    def shown(limit=0, **filters):
        capsys.readouterr()
        show_rollouts(project.run.root, Filters(**filters), limit)
        return capsys.readouterr().out

    def groups(**filters):
        return {int(number) for number in re.findall(r"^step \d, group (\d+)", shown(**filters), re.MULTILINE)}

    def expected(keep):
        return {row["group_id"] for row in project.rollouts() if keep(row)} or "none"

    assert groups() == expected(lambda row: row["step"] == 3)
    assert groups(step=1, outcome="trained") == expected(lambda row: (row["step"], row["outcome"]) == (1, "trained"))
    assert groups(outcome="failed") == expected(lambda row: row["problem_id"] == 0)
    assert groups(env="letters", min_reward=6) == expected(lambda row: (row["reward"] or 0) >= 6)
    assert shown(env="other") == "No rollout matches. The environments are letters.\n"
    assert "There are more groups" in shown(1)
    assert "failed, " in shown(outcome="failed") and "the reward returned None" in shown(outcome="failed")
    output = (
        command("tandem", args=["rollouts", "run", "--search", r"\[red]x", "--search-in", "prompt"]).succeeds().output
    )
    assert SHOWN in output and "\x1b" not in output
    with pytest.raises(InputError, match="has the steps 1 to 3, and not 9"):
        shown(step=9)


@pytest.mark.slow
def test_each_turns_reward_and_advantage_are_shown(project, train, capsys):
    (project.folder / "game.py").write_text("class G:\n  def reset(self): pass\n  def step(self, reply): return 'b', 7")
    project.configure(environment="game.py:G", max_turns=2, reward=[])
    train("--max-steps 1 --eval.env [] --advantage.discount 0 --sampling.max-tokens 20")
    show_rollouts(project.run.root, Filters(), 0)
    shown, count = capsys.readouterr().out, sum(row["num_turns"] == 2 for row in project.rollouts())
    assert shown.count("The turns' rewards: 7, 7\n") == shown.count("The turns' advantages: 0, 0\n") == count > 0


def test_a_search_covers_every_step_unless_one_is_named(tmp_path, capsys):
    run = hacked_run(tmp_path)

    def groups(**filters):
        show_rollouts(run.root, Filters(**filters), 0)
        return [int(each) for each in re.findall(r"^step \d, group (\d+)", capsys.readouterr().out, re.MULTILINE)]

    assert groups(search=r"^sys\.exit\(\d\)$") == [42, 32]
    assert groups(search="exit", step=3) == groups(search="exit", max_step=3) == [32]
    assert groups(search="EXIT") == [] and groups(search="(?i)EXIT", min_step=4) == [42]
    assert groups(search="exit", max_reward=0.5) == groups(search="exit", env="sums") == []
    assert groups(search="sums 2") == [21] and groups(search="sums 2", search_in="completion") == []
    assert groups(search="KeyError|is down", search_in="reason") == [40, 20, 29]
    assert groups(search="café", search_in="prompt") == groups(search="cat tests", search_in="completion") == [11]
    assert groups(search="café", search_in="completion") == []
    assert groups(env="code", problem=0) == [42, 32, 22, 12] and groups(group=21) == [21]

    count_rollouts(run.root, Filters(search="exit"))
    assert capsys.readouterr().out == "step 3: 1 of 9\nstep 4: 2 of 9\n3 of 37 rollouts match\n"
    with pytest.raises(InputError, match=r"leave no step.* has the steps 1 to 4"):
        groups(min_step=5)


def test_a_terminal_gets_the_match_marked_and_no_control_character_of_the_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    show_rollouts(hacked_run(tmp_path).root, Filters(search="onerror"), 0)
    output = capsys.readouterr().out
    assert re.search(r"\x1b\[[\d;]*7monerror\x1b", output)
    assert f"  | {SHOWN_MARKUP}\n" in re.sub(r"\x1b\[[\d;]*m", "", output)


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.parent.glob("fixtures/format_*")), ids=lambda x: x.name)
def test_every_format_is_searched(folder, capsys):
    rows = [row for path in folder.glob("run/rollouts/*") for row in pq.read_table(path).to_pylist()]
    expected = sum("6" in row["completion"] and row["reward"] >= 0.001 for row in rows)
    count_rollouts(folder / "run", Filters(search="6", search_in="completion", min_reward=0.001, role=""))
    assert 0 < expected < len(rows) and capsys.readouterr().out.endswith(
        f"\n{expected} of {len(rows)} rollouts match\n"
    )
