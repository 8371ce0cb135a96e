"""The `math` reward. The labels here and in fixtures/maths.jsonl are model-labelled; GSM8K's are its own."""

import json
import re
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.rewards.builtin import math
from orchestrator.rewards.math_grading import grade

SOLUTIONS = Path(__file__).parents[4] / "shared" / "gsm8k" / "solutions-300.jsonl"
SAMPLES = (Path(__file__).parents[2] / "fixtures" / "maths.jsonl").read_text().splitlines()
FORMS = (Path(__file__).parents[2] / "inputs/formats/math-equivalent-forms/test.jsonl").read_text().splitlines()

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
(2,7] | \boxed{2 < x \le 7} | \boxed{7 \ge x > 2} | \boxed{x \in (2, 7]} | \boxed{\{x \mid 2 < x \leq 7\}} | \boxed{x > 2 \text{ and } x \le 7} | The answer is $2 < t \leqslant 7$. | ! | \boxed{2 \le x \le 7} | \boxed{2 < x < 7} | \boxed{x > 2 \text{ or } x \le 7} | \boxed{2 < x^2 \le 7} | \boxed{2 < 2x \le 7} | \boxed{x > 2, y \le 7} | \boxed{\{x \in \mathbb{Z} \mid 2 < x \le 7\}} | \boxed{x \notin (2, 7]}
(-\infty,4) | \boxed{t < 4} | \boxed{4 > t} | \boxed{\{t : t < 4\}} | ! | \boxed{t \le 4} | \boxed{t > 4} | \boxed{4} | \boxed{3 < 4}
x \ge \frac{1}{2} | \boxed{[0.5, \infty)} | \boxed{x \geq 0.5} | \boxed{\frac12 \le x} | \boxed{x \in [\frac{1}{2}, +\infty)} | Answer: x >= 1/2 | ! | \boxed{(0.5, \infty)} | \boxed{x > 0.5} | \boxed{0.5} | \boxed{y \ge 0.5}
\{x|1<x<6\} | \boxed{(1,6)} | \boxed{1 < x < 6} | \boxed{\left\{ t \in \mathbb{R} \;\middle|\; 1 < t < 6 \right\}} | ! | \boxed{[1,6]} | \boxed{\{1, 6\}} | \boxed{(6, 1)} | \boxed{1, 6}
(-\infty, -1) \cup [3, \infty) | \boxed{x < -1 \text{ or } x \ge 3} | Answer: x < -1 or x >= 3 | \boxed{\{x \mid x \ge 3 \text{ or } x < -1\}} | \boxed{[3, \infty) \cup (-\infty, -1)} | \boxed{x < -1, x \ge 3} | \boxed{\mathbb{R} \setminus [-1, 3)} | \boxed{x < -1} or \boxed{x \ge 3} | Answer: (-\u221e, -1) \u222a [3, \u221e) | ! | \boxed{x < -1 \text{ and } x \ge 3} | \boxed{x < -1} | \boxed{x \le -1 \text{ or } x \ge 3} | \boxed{[-1, 3)}
x<-1 \text{ or } x>3 | \boxed{(-\infty,-1) \cup (3,\infty)} | \boxed{x > 3 \text{ or } x < -1} | ! | \boxed{(-1, 3)} | \boxed{x > 3}
x \neq 2 | \boxed{(-\infty, 2) \cup (2, \infty)} | \boxed{\mathbb{R} \setminus \{2\}} | \boxed{\{x \mid x \ne 2\}} | ! | \boxed{2} | \boxed{x = 2} | \boxed{x \ne 3}
(-\infty, \infty) | \boxed{\mathbb{R}} | \boxed{x \in \mathbb{R}} | \boxed{\text{all real numbers}} | ! | \boxed{\mathbb{Z}} | \boxed{\emptyset} | \boxed{x > 0}
\{0\} \cup [1, 2] | \boxed{x = 0 \text{ or } 1 \le x \le 2} | ! | \boxed{[0, 2]} | \boxed{[1, 2]}
(0, \frac{\sqrt{3}}{3}] | \boxed{0 < e \le \frac{1}{\sqrt{3}}} | \boxed{0 < k \le \frac{1}{\sqrt3}} | ! | \boxed{0 < k \le \sqrt{3}}
a \le 0 | \boxed{(-\infty, 0]} | ! | \boxed{(-\infty, 0)}
\frac{2+p+q}q | \boxed{\dfrac{p+q+2}{q}} | ! | \boxed{\dfrac{p+q+2}{p}}
\frac a{b+1} | \boxed{\frac{a}{1+b}} | ! | \boxed{\frac{a}{b}+1}
\frac\pi2 | \boxed{\frac{\pi}{2}} | \boxed{\tfrac12\pi} | ! | \boxed{\pi}
\frac{\sqrt3}\pi | \boxed{\frac{\sqrt{3}}{\pi}} | ! | \boxed{\sqrt{3}\pi}
\dfrac 3 4 x | \boxed{\frac{3x}{4}} | ! | \boxed{\frac{3}{4x}}
\frac{n(n+1)}2 | \boxed{\frac{n^2+n}{2}} | \boxed{\binom{n+1}2} | \boxed{{n(n+1) \over 2}} | ! | \boxed{n(n+1)}
2\sqrt x | \boxed{\sqrt{4x}} | \boxed{2\sqrt{x}} | ! | \boxed{2x}
\sqrt[3]2 | \boxed{2^{1/3}} | ! | \boxed{\sqrt{2}}
$a_{\min }=k^{2}+k$ | \boxed{k^2+k} | \boxed{a_{\text{min}} = k(k+1)} | ! | \boxed{k^2} | \boxed{a_{\max} = k^2 + k}
12 | \boxed{S_{\triangle ABC} = 12} | \boxed{V_{\text{max}} = 12} | \boxed{\max f(x) = 12} | \boxed{f'(1) = 12} | \boxed{|AB| = 12} | \boxed{P(X = 1) = 12} | \boxed{\theta_{1} = 12} | \boxed{\Delta x = 12} | \boxed{\bar{x} = 12} | \boxed{\text{twelve}} | The answer is twelve. | \boxed{12^{\text{th}}} | Answer: 12th | \boxed{12\text{th}} | \boxed{12^{th}} | The answer is the 12th term. | ! | \boxed{x \ne 12} | \boxed{\text{twenty}} | \boxed{12^{t}} | \boxed{\frac{1}{12}\text{th}}
f_{\max}(x) = 5 | \boxed{5} | ! | \boxed{6}
a_n = 2^n - 1 | \boxed{2^n - 1} | \boxed{a_{n} = -1 + 2^{n} \text{ for all } n \ge 1} | ! | \boxed{2^n} | \boxed{a_{n+1} = 2^n - 1}
21st | \boxed{21} | \boxed{21^{\text{st}}} | ! | \boxed{21s} | \boxed{22nd}
$g(x)=3x,g(x)=-3x$ | \boxed{g(x) = 3x \text{ and } g(x) = -3x} | \boxed{g(x) = -3x \quad \text{or} \quad g(x) = 3x} | \boxed{g(x) = \pm 3x} | \boxed{g(x)=3x} and \boxed{g(x)=-3x} | \boxed{g(x) = 3x; g(x) = -3x} | \boxed{3x, -3x} | ! | \boxed{g(x) = 3x} | \boxed{g(x) = -3x} | \boxed{g(x) = 3x \text{ and } g(x) = -2x} | \boxed{g(x) = 3x, g(x) = -3x, g(x) = 0}
f(x)=x \text{ or } f(x)=0 | \boxed{f(x) = 0, f(x) = x} | \boxed{f(x) \equiv 0 \text{ and } f(x) = x} | ! | \boxed{f(x) = 0}
g(x)=4 | \boxed{g(x) = 4 \text{ for all } x} | \boxed{g(x) = 4 \text{ for all } x \in \mathbb{R}} | \boxed{g(x) = 4, \ \forall x \in \mathbb{R}} | \boxed{g(x) = 4 \text{ for every real number } x} | \boxed{g(x) \equiv 4} | The answer is g(x) = 4 for all x. | ! | \boxed{g(x) = 5 \text{ for all } x} | \boxed{g(x) = 4 \text{ for some } x} | \boxed{g(x) = 4 \text{ for all } x \text{ except } 0} | \boxed{g(x) = 4 \text{ for all } x \text{ or } g(x) = 0} | \boxed{g(x) = 4 \text{ for all } x > 7}
f(x) = x + 1 \text{ for all } x \in \mathbb{R} | \boxed{f(x) = 1 + x} | \boxed{x + 1} | ! | \boxed{f(x) = x}
f(x) = x + c | \boxed{f(x) = x + c, \text{ where } c \text{ is a constant}} | \boxed{f(x) = c + x \text{ for some constant } c} | ! | \boxed{f(x) = x}
x = 1, y = 2 | \boxed{y = 2, x = 1} | \boxed{x = 1 \text{ and } y = 2} | \boxed{(x, y) = (1, 2)} | \boxed{(1, 2)} | ! | \boxed{x = 2, y = 1} | \boxed{(x, y) = (2, 1)} | \boxed{(2, 1)} | \boxed{x = 1}
(1, 2) | \boxed{x = 1, y = 2} | \boxed{(x, y) = (1, 2)} | ! | \boxed{x = 2, y = 1}
2, 5 | \boxed{x_1 = 2, x_2 = 5} | \boxed{x \in \{2, 5\}} | \boxed{2; 5} | ! | \boxed{2 < x < 5}
2x + y = 3 | \boxed{y = 3 - 2x} | \boxed{2x + y - 3 = 0} | \boxed{4x + 2y = 6} | ! | \boxed{3} | \boxed{2x - y = 3}
0.5 | \boxed{50\%} | \boxed{\frac12} | ! | \boxed{0.5\%} | Answer: 0.5 percent | \boxed{0.5 \text{ percent}} | \boxed{0.5\text{\%}} | So we get 0.5%
25 | \boxed{25\%} | ! | \boxed{0.25} | \boxed{0.25\%}
12.5 | \boxed{12.5\%} | ! | \boxed{1.25\%}
0.5\% | \boxed{0.005} | \boxed{0.5\%} | \boxed{\frac{1}{2}\%} | ! | \boxed{50\%} | \boxed{0.5}
20 \u00b0C | \boxed{20^\circ\text{C}} | \boxed{20} | Answer: 20 degrees Celsius | \boxed{20^{\circ} \mathrm{C}} | Answer: 20\u2103 | \boxed{20^\circ} | ! | Answer: 20 \u00b0F | \boxed{20^\circ F} | \boxed{20^\circ\text{F}} | Answer: 20 degrees Fahrenheit | \boxed{20 \text{ K}} | So it is 20 \u00b0F | \boxed{20\%} | \boxed{-20^\circ C}
30^\circ | \boxed{30} | Answer: 30 degrees | ! | \boxed{30 \text{ radians}} | \boxed{30\%}
5 kg | \boxed{5\text{ kilograms}} | ! | So it weighs 5 pounds | \boxed{5 \text{ tons}} | The answer is 5 grams of salt. | \boxed{5\,\mu\text{g}}
\$5 | \boxed{5} | Answer: 5 dollars | ! | Answer: 5 cents | Answer: \u20ac5 | Answer: 5 euros | Answer: \u00a35
4 \text{ cm}^2 | Answer: 4 square centimeters | \boxed{4 \text{ sq cm}} | ! | \boxed{4 \text{ cm}} | \boxed{4 \text{ cm}^3} | Answer: 4 square meters | Answer: 4 cubic centimeters
60 mph | Answer: 60 miles per hour | ! | Answer: 60 km/h
3 \text{ MB} | \boxed{3} | ! | \boxed{3 \text{ GB}}
2020-01-05 | \boxed{2020-01-05} | The answer is 2020-01-05. | \boxed{\text{January 5, 2020}} | Answer: 5 Jan 2020 | So it was on 2020-01-05 | \boxed{2020/01/05} | ! | \boxed{2020-05-01} | \boxed{2014} | \boxed{2019-01-04} | So it was on 2020-05-01 | \boxed{\text{May 1, 2020}}
01/05/2020 | \boxed{1/5/2020} | ! | \boxed{02/10/2020} | \boxed{05/01/2020} | \boxed{\frac{1}{10100}}
March 3 | \boxed{\text{March 3rd}} | Answer: 3 March | ! | \boxed{\text{May 3}} | Answer: April 3 | \boxed{3}
2014 | \boxed{2014} | ! | \boxed{2020-01-05}
4:30 | \boxed{4:30} | \boxed{04:30} | Answer: 4:30 pm | The train leaves at 4:30 | \boxed{4\!:\!30} | \boxed{4{:}30} | ! | \boxed{2:15} | \boxed{8:60} | \boxed{\frac{2}{15}} | The train leaves at 2:15
4:30 PM | \boxed{16:30} | Answer: 4:30 p.m. | \boxed{4:30} | ! | \boxed{4:30 AM} | \boxed{2:15 \text{ PM}}
3 pm | \boxed{3:00 \text{ PM}} | \boxed{15:00} | \boxed{3} | ! | \boxed{3 \text{ am}}
3:4 | \boxed{\frac{3}{4}} | \boxed{6:8} | ! | \boxed{4:3}
\frac{2}{15} | \boxed{2:15} | ! | \boxed{15:2}
10-20 | \boxed{10-20} | Answer: 10\u201320 | Answer: 10 to 20 | ! | \boxed{20-30} | \boxed{-10} | \boxed{5-15} | \boxed{10}
-10 | \boxed{-10} | ! | \boxed{10-20}
10 | \boxed{10} | ! | Answer: 10 to 20 | The answer is between 10 and 20 | Answer: 10 or so, maybe 11 | \boxed{20-10}
555-1234 | \boxed{555-1234} | ! | \boxed{556-1235}
1.2.3 | \boxed{1.2.3} | ! | \boxed{1.2.4} | \boxed{0.36} | \boxed{1.2}
cat | \boxed{cat} | \boxed{\text{cat}} | The answer is cat. | Answer: Cat | ! | \boxed{act} | Answer: act | \boxed{tac} | \boxed{\text{act}}
on | \boxed{on} | ! | \boxed{no}
ABC | \boxed{ABC} | \boxed{\text{ABC}} | ! | \boxed{CBA} | \boxed{BAC}
abc | \boxed{abc} | \boxed{a \cdot b \cdot c} | ! | \boxed{ab}
xy | \boxed{yx} | \boxed{x \cdot y} | ! | \boxed{x}
R2D2 | \boxed{R2D2} | ! | \boxed{D2R2} | \boxed{4DR}
cat, dog | \boxed{dog, cat} | Answer: cat and dog | ! | \boxed{act, god}
3 cats | \boxed{3} | Answer: 3 cats | ! | Answer: 4 cats
5 | The answer is not 4, it is 5. | It is not hard: we get 5 | \boxed{5}, not 6 | The answer is 5, not 6. | ! | The answer is not 5. | It isn't 5. | The answer cannot be $5$. | So x \ne 5 | It is greater than 5. | The answer is never 5 | It is at most 5. | It is either 4 or 5. | The answer is anything but 5. | \boxed{\text{not } 5} | The answer is not \boxed{5}. | So $x \neq 5$. | So x > 5 | Answer: 5 is wrong | It is definitely not equal to 5
33\frac{1}{3}\% | \boxed{\frac{1}{3}} | \boxed{\frac{100}{3}\%} | ! | \boxed{11\%}
9:16 | \boxed{\frac{9}{16}} | \boxed{9 : 16} | ! | \boxed{18:32} | \boxed{16:9}
C2H6 | \boxed{C2H6} | It is C2H6. | ! | \boxed{C3H4}
x_1 | \boxed{x_{1}} | ! | \boxed{x_2}
ma | \boxed{F = ma} | \boxed{m \cdot a} | ! | \boxed{mg}
mgh | \boxed{hmg} | ! | \boxed{mg}
0 < x < a | \boxed{(0, a)} | \boxed{a > x > 0} | ! | \boxed{(0, a]} | \boxed{0 < a < x}
x < y | \boxed{y > x} | ! | \boxed{x > y}
x > 0, x \ne 1 | \boxed{(0, 1) \cup (1, \infty)} | So we need $x > 0 \text{ and } x \ne 1$. | ! | \boxed{x > 0} | \boxed{x > 0 \text{ or } x \ne 1}
x = 2k\pi, k \in \mathbb{Z} | \boxed{x = 2\pi k \text{ for any integer } k} | ! | \boxed{x = 2k\pi, k \in \mathbb{N}} | \boxed{x = k\pi, k \in \mathbb{Z}}
nine | \boxed{9} | \boxed{\text{nine}} | ! | \boxed{8}
9 | \boxed{\text{ninth}} | Answer: 9th | \boxed{9\text{th grade}} | \boxed{9^\text{th}} | ! | \boxed{\text{one ninth}} | \boxed{9st}
5 | He has more than Ann: 5 | Total <<2+3=5>>5 | Whether it is prime or not \boxed{5} | She has 5 more than Tom. | He doesn't have 3, so he has 5. | \boxed{12 - 7} | ! | I don't think it is 5. | I do not believe the answer is 5. | 5 is not the answer.
apple | It is an apple. | ! | It is not an apple.
(2, \infty) | So the solution is x > 2. | \boxed{f(x) > 2} | ! | So the solution is not x > 2. | \boxed{x > 2, x \in \mathbb{Z}}
\{1, 2\} | \boxed{\{x \mid x = 1 \text{ or } x = 2\}} | ! | \boxed{\{x \mid x = 1\}}
(2, 1) | \boxed{m = 2, b = 1} | \boxed{y = 1, x = 2} | ! | \boxed{y = 2, x = 1}
f(x) = x, f(x) = -x | \boxed{f(x) = x \text{ for all } x \text{ or } f(x) = -x \text{ for all } x} | \boxed{f(t) = -t, f(t) = t} | ! | \boxed{f(t) = x, f(t) = -x}
1:30 | \boxed{1:30} | ! | \boxed{2:60}
1990 - 1995 | Answer: from 1990 to 1995 | ! | \boxed{1991 - 1996}
2 hours 30 minutes | \boxed{2 \text{ hours } 30 \text{ minutes}} | ! | Answer: 2 hours 15 minutes | Answer: 2 hours
30 km north | \boxed{30} | Answer: 30 km to the north | ! | Answer: 30 km south
(555) 123-4567 | Answer: 555-123-4567 | ! | \boxed{(555) 124-4568}
"""


def listed_cases():
    for line in CASES.strip().splitlines():
        line = re.sub(r"\\u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), line)
        line = re.sub(r"\\n(?!eq?\b|otin\b)", "\n", line)
        answer, *replies = line.split(" | ")
        yield from ((reply, answer, index < replies.index("!")) for index, reply in enumerate(replies) if reply != "!")


@pytest.mark.parametrize(("completion", "answer", "is_right"), list(listed_cases()))
def test_a_careful_grader_would_agree(completion, answer, is_right):
    assert math(completion, answer, "stop") == is_right


@pytest.mark.parametrize("sample", list(map(json.loads, SAMPLES)), ids=lambda sample: sample["completion"][-30:])
def test_replies_in_the_styles_of_other_trainers(sample):
    assert math(sample["completion"], sample["answer"], "stop") == sample["correct"]


@pytest.mark.parametrize("row", list(map(json.loads, FORMS)), ids=lambda row: row["prompt"])
def test_a_right_answer_in_another_usual_form(row):
    assert math(row["reply"], row["answer"], "stop") == row["correct"]


@settings(max_examples=25)
@given(st.integers(-9, 9), st.integers(1, 9), st.lists(st.booleans(), min_size=4, max_size=4))
def test_an_inequality_matches_only_the_interval_with_its_ends(low, width, are_open):
    signs = ["<" if each else r"\le" for each in are_open]
    inequality = f"{low} {signs[0]} x {signs[1]} {low + width}"
    interval = f"{'[('[are_open[2]]}{low}, {low + width}{'])'[are_open[3]]}"
    for reply, answer in ((inequality, interval), (interval, inequality)):
        assert math(rf"\boxed{{{reply}}}", answer, "stop") == (are_open[:2] == are_open[2:])


def test_a_tolerance_is_relative():
    replies = [r"\boxed{4.22e-9}", r"\boxed{4.3e-9}", r"\boxed{0}"]
    assert [math(each, "4.2e-9", "stop", tolerance=0.01) for each in replies] == [1, 0, 0]


SHAPES = [
    "{n}", "-{n}", "{n}.{m}1", "0.0000000{n}1", "{n}.5e-{e}", r"{n}.5 \times 10^{{{e}}}", r"\frac{{{n}}}{{{m}}}",
    r"{n}\sqrt{{{m}}}", r"\frac{{{n}\pi}}{{{m}}}", "{n}x^2 + {m}", "({n}, -{m})", "[-{m}, {n})", "-{m}, {n}", "{n} + {m}i",
    r"{n}\%", r"\sqrt{{{n}}} \times 10^{{-{e}}}", "y = {n}x - {m}", r"\begin{{pmatrix}} {n} \\ {m} \end{{pmatrix}}",
]  # fmt: skip


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("question", "answer", "right", "restated"),
    [
        (
            "What is 814 times 65?",
            52910,
            ["814 * 65 = 52910", "814 * 65 is 52,910"],
            ["814 * 65", r"\boxed{65 \cdot 814}"],
        ),
        ("What is 29,645 over 77?", 385, [r"\boxed{\frac{770}{2}}"], ["29645 / 77", r"So \boxed{\frac{29645}{77}}"]),
        ("Raise 12 to the power 3.", 1728, ["12^3 = 1728"], ["12**3", r"The answer is $12^{3}$."]),
        ("What is 1.5 - 4?", -2.5, ["-5/2"], ["1.5 - 4", "It is (1.5 - 4)."]),
        ("3 of 4 balls are red. What share is that?", 0.75, ["3/4", r"\boxed{\frac{3}{4}}"], []),
        ("How many subsets has a set of 10?", 1024, [r"\boxed{2^{10}}"], []),
        ("Expand 2 squared times 3 as primes.", r"2^2 \cdot 3", [r"\boxed{3 \cdot 2^2}"], []),
    ],
)
def test_the_questions_own_arithmetic_is_no_answer(question, answer, right, restated):
    for prompt in question, [{"role": "user", "content": [{"type": "text", "text": question}]}]:
        rewards = [math(reply, answer, "stop", prompt=prompt) for reply in right + restated]
        assert rewards == [1] * len(right) + [0] * len(restated)
