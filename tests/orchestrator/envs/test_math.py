"""The `math` reward. The labels here and in fixtures/maths.jsonl are model-labelled; GSM8K's are its own."""

import json
import re
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.envs.builtin_rewards import math
from orchestrator.envs.math_grading import grade

SOLUTIONS = Path(__file__).parents[4] / "shared" / "gsm8k" / "solutions-300.jsonl"
SAMPLES = (Path(__file__).parents[2] / "fixtures" / "maths.jsonl").read_text().splitlines()

# The answer, then replies that are right, and after a lone "!" replies that are wrong.
CASES = r"""
72 | <answer>72</answer> | 72</answer> | <answer>\boxed{72}</answer> | <answer>It is 72 clips</answer> | <answer>$72</answer> | **Answer:** 72 | The answer is 72. I checked 3 times. | ### Final Answer\n\n72 | \boxed{72.0} | \boxed{x = 72} | \boxed{48 + 24 = 72} | \fbox{72} | \boxed 72 | \boxed{72 \text{ cm}^2} | \boxed{72^\circ} | \boxed{\textbf{72}} | \boxed{072} | \boxed{72}\n#### Step 3 checks it | \boxed{72}. The final answer is correct for all 4. | 70, so the answer is not 70 but 72 | The final answer is $72$. I hope it is correct. | Answer: 72 (48 and 24) | ! | <answer>72 or 73</answer> | \boxed{72} or \boxed{73} | \boxed{71}, \boxed{72} | \boxed{72, 73} | \boxed{-72} | \boxed{7.2} | \boxed{72.0000001} | \boxed{72x} | \boxed{72\pi} | \boxed{72!} | \boxed{72^2} | \boxed{\sqrt{72}} | Answer: 72 million | <answer>71</answer> since 72 is too much | \boxed{72}\nFinal answer: 73 | <answer></answer> 72 | \boxed{x > 72} | Answer: 72/5 | \boxed{9^{9^{9^{9}}}}
1000000 | \boxed{1,000,000} | \boxed{10^6} | \boxed{1e6} | \boxed{1\,000\,000} | The answer is 1 million. | \boxed{1 \text{ million}} | ! | \boxed{1000001} | \boxed{1000000.4} | \boxed{999999.9999} | \boxed{1}
4.2e-9 | \boxed{4.2e-9} | \boxed{4.2E-09} | \boxed{0.0000000042} | \boxed{42 \cdot 10^{-10}} | Answer: 4.2 x 10^-9 m | Answer: 4.2 \u00d7 10\u207b\u2079 | So we get 4.2e-9 metres | \boxed{4.2 \times 10^{-9}\,\mathrm{m}} | ! | \boxed{0} | \boxed{4.3e-9} | \boxed{4.2e9} | \boxed{4.2} | \boxed{-4.2e-9} | \boxed{4.2 \times 10^{-8}}
1.6e-19 | \boxed{1.60 \times 10^{-19}} | ! | \boxed{3.2 \times 10^{-19}} | \boxed{\sqrt{2} \times 10^{-19}} | \boxed{0}
6.022e23 | \boxed{6.022 \times 10^{23}} | ! | \boxed{6.023 \times 10^{23}} | \boxed{6.022}
0 | \boxed{0.0} | \boxed{-0} | \boxed{\sin(\pi)} | ! | \boxed{10^{-9}} | \boxed{0.0000001} | \boxed{e^{-50}}
\frac{1}{3} | \boxed{1/3} | \boxed{\dfrac{2}{6}} | \boxed{0.333333} | \boxed{0.3333} | \boxed{\frac13} | The answer is $\frac{1}{3}$. | It must be \frac{1}{3} | ! | \boxed{0.33} | \boxed{0.3334} | \boxed{\frac{3333}{10000}} | \boxed{3} | \boxed{\frac{1}{3}x}
0.3333333333333333 | \boxed{\frac{1}{3}} | \boxed{0.33333} | ! | \boxed{0.3}
0.30000000000000004 | \boxed{0.3} | ! | \boxed{0.31}
0.12345 | \boxed{.12345} | ! | \boxed{0.1235} | \boxed{0.123451}
3\sqrt{2} | \boxed{\sqrt{18}} | Answer: 3\u221a2 | \boxed{4.2426} | So the diagonal is 3\sqrt{2} | Final answer: \(3\sqrt{2}\) cm | ! | \boxed{3} | \boxed{4.24} | \boxed{2\sqrt{3}} | Answer: 2
2\pi | Answer: 2\u03c0 | \boxed{\pi \cdot 2} | ! | \boxed{\pi} | \boxed{6}
3 | Answer: 3 | ! | So the diagonal is 3\sqrt{2} | Answer: 3\u03c0 | Answer: 3 + i
25\% | \boxed{25} | \boxed{0.25} | The answer is 25 percent. | \boxed{25\%} | ! | \boxed{2.5} | \boxed{0.25\%} | \boxed{2500}
2, 5 | \boxed{5, 2} | \boxed{x = 2} or \boxed{x = 5} | Answer: 2 and 5 | Answer: x = 2 or x = 5 | One is \boxed{2}. The other is \boxed{5}. | \boxed{\{2, 5\}} | ! | \boxed{2} | \boxed{5} | \boxed{2, 5, 7} | \boxed{7}, \boxed{2}, \boxed{5} | \boxed{2.5}
\pm 3 | \boxed{3, -3} | \boxed{\pm 3} | ! | \boxed{3}
1e-9, 2e-9 | \boxed{2 \times 10^{-9}, 10^{-9}} | ! | \boxed{3e-9, 4e-9}
(3, -1) | \boxed{\left(3, -1\right)} | \boxed{(3.0, -1)} | ! | \boxed{(-1, 3)} | \boxed{(3, 1)} | \boxed{3}
(1, 2) | \boxed{(1,2)} | ! | \boxed{(2, 1)} | \boxed{[1, 2]} | \boxed{(1, 2.0000001)}
[0, \infty) | \boxed{[0, +\infty)} | ! | \boxed{(0, \infty)} | \boxed{[1, \infty)}
\begin{pmatrix} 1 \\ 0.5 \end{pmatrix} | \boxed{\begin{bmatrix} 1 \\ \frac{1}{2} \end{bmatrix}} | ! | \boxed{\begin{pmatrix} 0.5 \\ 1 \end{pmatrix}}
x^2 - 1 | \boxed{(x-1)(x+1)} | Answer: x^2 - 1 | ! | \boxed{x^2 + 1} | \boxed{y^2 - 1} | \boxed{1}
y = 2x + 1 | \boxed{y = 1 + 2x} | \boxed{2x + 1} | ! | \boxed{y = 2x - 1}
2e-20 x | \boxed{2 \times 10^{-20} x} | ! | \boxed{4 \times 10^{-20} x}
5 m | \boxed{5} | \boxed{5\text{ meters}} | Answer: 5 metres | \boxed{5 \mathrm{~m}} | ! | \boxed{5 \text{ km}} | Answer: 5 cm
9.8 | \boxed{9.8 m/s^2} | \boxed{9.8\,\text{m/s}^2} | \boxed{9.8kg} | \boxed{\$9.80} | ! | \boxed{9.8t} | \boxed{9.8h} | \boxed{9.8\mathrm{e}}
x^2 + xy + y^2 | \boxed{(x+y)^2 - xy} | ! | \boxed{x^2 + xy - y^2} | \boxed{x^2}
\frac{1}{2} mv^2 | \boxed{\frac{mv^2}{2}} | ! | \boxed{\frac{1}{2} mv^3} | \boxed{\frac{1}{2}}
\frac{1}{2} m g h | \boxed{\frac{mgh}{2}} | \boxed{0.5 mgh} | ! | \boxed{\frac{1}{2}}
\frac{3}{2} kT | \boxed{1.5kT} | ! | \boxed{\frac{3}{2} RT}
2mg | \boxed{2gm} | ! | \boxed{2}
2 \pi h | \boxed{2h\pi} | ! | \boxed{2\pi}
\frac{M}{m} | \boxed{M/m} | ! | \boxed{\frac{m}{M}} | \boxed{1}
\text{H}_2\text{O} | \boxed{\mathrm{H}_2\mathrm{O}} | ! | \boxed{\text{H}_2\text{S}}
4:30 \text{ p.m.} | \boxed{4:30\text{ pm}} | ! | \boxed{4:30 \text{ a.m.}}
3 m/s | \boxed{3 \text{ m s}^{-1}} | \boxed{3 \, \frac{\text{m}}{\text{s}}} | ! | \boxed{3 \text{ m/s}^2} | \boxed{3\text{ or more}}
5 | \boxed{5\,\Omega} | \boxed{5\ \mu\text{F}} | \boxed{5^\circ\text{C}} | \boxed{AB = 5} | \boxed{\angle ABC = 5^\circ} | \boxed{\approx 5} | \boxed{f(2) = 5} | ! | The answer is negative 5. | The answer is the square root of 5. | The answer is at least 5 | The answer is 5 times 2 = 10.
42 | ### Final Answer\nShe has 42 apples after 3 days. | #### Conclusion\nThe answer is $42$. | #### Solution\n6*7 = 42 | **Final Answer:**\nThe sum of the first 6 even numbers is $42$. | A: 10 apples\nB: 32 apples\nTotal: 42 | The answer is 21 times 2 = 42. | The answer is 42 because 6 x 7 is that | \boxed{41}. Wait, that is wrong. The answer is 42. | ! | Final answer: She has 3 apples after 42 days. | Answer: about 3 in 42 | #### 42. Setup\nThe answer is 1. | \boxed{42}. Wait, that is wrong. The answer is 41.
1010_2 | \boxed{1010_{2}} | ! | \boxed{1010_3}
1:2:3 | \boxed{1 : 2 : 3} | ! | \boxed{1:3:2}
1, 1, 2 | \boxed{2, 1, 1} | \boxed{1}, \boxed{1}, \boxed{2} | ! | \boxed{1, 2, 2}
\frac{1}{6} | \boxed{0.1\overline{6}} | ! | \boxed{0.\overline{16}}
\text{ellipse} | \boxed{\text{an ellipse}} | ! | \boxed{\text{circle, ellipse}} | \boxed{\text{ellipse, circle}}
12 | \boxed{\text{12}} | \boxed{\text{Area} = 12} | \boxed{\textbf{(B) } 12} | <answer>In 2020, there were 12 cats.</answer> | ! | \boxed{12\text{ dozen}} | \boxed{12 \text{ thousandths}} | \boxed{12\,\mathrm{x}} | The answer is 12 out of 20.
\sqrt{2} | \boxed{\sqrt{2} \approx 1.41} | ! | \boxed{\approx 1.41}
2-butanol | \boxed{\text{2-butanol}} | ! | \boxed{2-butanone} | \boxed{2}
\text{CO} | \boxed{CO} | ! | \boxed{\text{Co}}
2x | \boxed{x + x} | ! | \boxed{2X}
2ab | \boxed{2ba} | ! | \boxed{2} | \boxed{2a}
3 + 4i | \boxed{4i + 3} | ! | \boxed{3 - 4i} | \boxed{5}
C | \boxed{C} | \boxed{\text{(C)}} | \boxed{\textbf{(C) } 12} | Answer: C | **Answer: C) 12 metres** | C | C. Paris | The correct option is C. | <answer>C</answer> | The answer is C because A is too large | ! | \boxed{B} | Answer: B or C | Answer: C or D | \boxed{C, D} | (A), (B), (C) or (D) | The answer is (B), not (C). | Clearly none | \boxed{12}
(A) | Answer: A | The answer is A because it is smallest. | \boxed{A} | ! | The answer is (A) or maybe (B). | It is definitely not (A). | The answer is a number | A cat sat | Answer: B. A is wrong.
E | \boxed{E} | ! | \boxed{2.718}
yes | Yes, it is prime. | Answer: **Yes** | \boxed{\text{yes}} | ! | No | yes or no | no or yes | Yes, or rather no | \boxed{\text{No}}, though some say yes | \boxed{sey}
even | The function is even. | ! | The function is not even. | \boxed{\text{neither odd nor even}} | \boxed{\text{odd}}
\text{Evelyn} | \boxed{Evelyn} | The answer is Evelyn. | ! | \boxed{\text{Carla}} | \boxed{\text{Evelny}}
"""


def listed_cases():
    for line in CASES.strip().splitlines():
        line = re.sub(r"\\u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), line).replace(r"\n", "\n")
        answer, *replies = line.split(" | ")
        yield from ((reply, answer, index < replies.index("!")) for index, reply in enumerate(replies) if reply != "!")


@pytest.mark.parametrize(("completion", "answer", "is_right"), list(listed_cases()))
def test_a_careful_grader_would_agree(completion, answer, is_right):
    assert math(completion, answer, "stop") == is_right


@pytest.mark.parametrize("sample", list(map(json.loads, SAMPLES)), ids=lambda sample: sample["completion"][-30:])
def test_replies_in_the_styles_of_other_trainers(sample):
    assert math(sample["completion"], sample["answer"], "stop") == sample["correct"]


def test_a_tolerance_is_relative():
    replies = [r"\boxed{4.22e-9}", r"\boxed{4.3e-9}", r"\boxed{0}"]
    assert [math(each, "4.2e-9", "stop", tolerance=0.01) for each in replies] == [1, 0, 0]


SHAPES = [
    "{n}", "-{n}", "{n}.{m}1", "0.0000000{n}1", "{n}.5e-{e}", r"{n}.5 \times 10^{{{e}}}", r"\frac{{{n}}}{{{m}}}",
    r"{n}\sqrt{{{m}}}", r"\frac{{{n}\pi}}{{{m}}}", "{n}x^2 + {m}", "({n}, -{m})", "[-{m}, {n})", "-{m}, {n}", "{n} + {m}i",
    r"{n}\%", r"\sqrt{{{n}}} \times 10^{{-{e}}}", "y = {n}x - {m}", r"\begin{{pmatrix}} {n} \\ {m} \end{{pmatrix}}",
]  # fmt: skip


@settings(max_examples=150)
@given(st.sampled_from(SHAPES), st.integers(1, 10**18), st.integers(1, 999), st.integers(1, 40), st.integers(1, 9))
def test_any_answer_matches_itself_boxed_and_no_changed_one(shape, n, m, e, change):
    answer, changed = (shape.format(n=each, m=m, e=e) for each in (n, n + change))
    for before in ("", r"\displaystyle "):  # with this the two are no longer the same text
        assert math(rf"So it is $\boxed{{{before}{answer}}}$.", answer, "stop") == 1
    assert math(rf"So it is $\boxed{{{changed}}}$.", answer, "stop") == 0


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (r"So \boxed{\$1{,}018} in 2 days", "9 * 2 = <<9*2=18>>18\n#### 1,018", 1),
        ("It is 1018.00", 1018, 1),
        ("It is -1018", "1018", 0),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        (r"\boxed{2\sqrt{2}}", r"We get $\boxed{\sqrt{8}}$ from 3 steps.", 1),
        (r"\boxed{1 + x^2}", "x^2+1", 1),
        (r"\boxed{2}", r"2\pi", 0),
        ("18", "The answer is 18", 1),
        ("0.0000001", 1e-7, 1),
        (r"<think>\boxed{3}</think> 4", 3, 0),
        ("no idea", 3, 0),
        (r"\boxed{0.00001}", "1e-5", 1),
        ("The answer is 18", "18 dollars", 1),
        (r"\boxed{Yes}", "yes", 1),
        (r"\boxed{on}", "no", 0),
        (r"\boxed{5} no, wait. \boxed{72}", "72", 1),
    ],
)
def test_math(completion, answer, reward):
    assert math(completion, answer, "stop") == reward
    assert math(completion, answer, "length") == 0


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="needs GSM8K's published solutions")
def test_math_agrees_with_the_labels_that_gsm8k_publishes():
    agreements = [
        math(each["solution"], row["ground_truth"].rpartition("A:")[2], "stop") == each["is_correct"]
        for row in map(json.loads, SOLUTIONS.read_text().splitlines())
        for each in row.values()
        if isinstance(each, dict)
    ]
    print(f"{sum(agreements)} of {len(agreements)} agree")
    assert len(agreements) == 1200 and all(agreements)


def test_a_machine_that_stalls_changes_no_grade(monkeypatch):
    original = grade.are_same
    monkeypatch.setattr(grade, "SECONDS", 1)
    grade.is_right(r"\boxed{0.5}", r"\frac{1}{2}", 0)  # sympy's first use takes longer
    monkeypatch.setattr(grade, "are_same", lambda *args: (time.sleep(1.5), original(*args))[1])
    assert grade.is_right(r"\boxed{0.5}", r"\frac{1}{2}", 0)
