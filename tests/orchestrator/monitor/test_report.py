import json
import re
from html.parser import HTMLParser

import pytest

from orchestrator.monitor.report import write_report
from shared.errors import InputError

HOSTILE = "[red]x[/bold] </pre><script>x()</script> \x1b[2J\u202e"
SHOWN = "[red]x[/bold] </pre><script>x()</script> \\x1b[2J\\u202e"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text := path.read_text())
        self.figures = json.loads(re.search(r"const figures = (.*);", text)[1])
        titles = [text for tag, text in self.texts if tag == "h3" and text.strip()]
        self.plots = dict(zip(titles, (figure["data"] for figure in self.figures), strict=False))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append((self.tags[-1][0] if self.tags else "", data))


@pytest.mark.slow
def test_runs_overlay_with_their_own_numbers_and_all_text_stays_text(project, train, tmp_path):
    project.write_data("train.jsonl", [{"prompt": HOSTILE}])
    train("--max-steps 2")
    train(f"--max-steps 1 --output-dir {tmp_path}/<b>other")
    write_report([project.run.root, tmp_path / "<b>other"], tmp_path / "both.html")
    page = Page(tmp_path / "both.html")

    ours, other = page.plots["Reward"]
    assert ours["y"] == [line["reward/mean"] for line in project.steps()] and other["name"] == "&lt;b&gt;other"
    assert page.plots["Evaluation"][0]["x"] == [0, 2]
    assert {"Length in tokens", "Entropy", "Gradient norm", "Log-probability gap", "Staleness"} <= set(page.plots)
    spent = sum(
        dict(zip(bar["y"], bar["x"], strict=True)).get("run: servers", 0) for bar in page.plots["Where the time went"]
    )
    assert spent == pytest.approx(sum(line["time/step"] for line in project.steps()))

    assert [tag for tag, _ in page.tags].count("script") == 2
    assert not [attrs for _, attrs in page.tags if "src" in attrs or attrs.get("href", "data:,") != "data:,"]
    assert sum(SHOWN in text for tag, text in page.texts if tag == "pre") == 3 * 4
    best = max((row for row in project.rollouts() if row["step"] == 2), key=lambda row: row["reward"])
    assert ("b", f"Reward {best['reward']:.3g}") in page.texts


def test_a_long_run_is_thinned_and_a_gap_in_its_numbers_does_no_harm(tmp_path):
    lines = ({"step": step, "time/step": 1, "reward/mean": step, "grad_norm": None} for step in range(1, 5001))
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 50')
    write_report([tmp_path], tmp_path / "report.html")
    [curve] = Page(tmp_path / "report.html").plots["Reward"]
    assert len(curve["x"]) <= 2000 and (curve["x"][-1], curve["y"][0]) == (5000, 2)


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(InputError, match=r"has no metrics\.jsonl"):
        write_report([tmp_path], tmp_path / "report.html")
