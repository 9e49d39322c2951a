import gzip
import json
import random

import pytest

from ncd.iq.bank import read_bank, write_xml
from ncd.iq.question import ParseError, Question
from ncd.iq.sequences import baselines, mdl
from ncd.iq.sequences.parser import parse_series
from tests.commands import run_cli, run_cli_expecting_error


def make_series(stem, *options):
    return parse_series(Question("test", "1", "sequence", stem, options))


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("1, 2, 5, 26, ?", "677"),
        ("4 9 16 25 ( )", "36"),
        ("What comes next? 13, 17, 19, 23, 29, 31, ...", "37"),
        ("3\uff0c5\uff0c8\uff0c13\uff0c21\uff0c\uff08 \uff09\u3002", "34"),
        ("\u22123, 6, \u221212, 24, __", "-48"),
        ("1, 30, 4, 28, 7, 26, 10, ?", "24"),
        ("2, 3, 6, 4, 5, 20, 7, 2, 14, 3, 9, ?", "27"),
        ("1/3, 3/7, 5/11, 7/15, ?", "9/19"),
        ("2/4, 4/7, 6/10, 8/13, ?", "5/8"),
        ("0.5, 1.25, 2, 2.75, ?", "3.5"),
        ("√2, √5, √10, √17, ?", "√26"),
        ("Z, W, T, Q, ?", "N"),
        ("23, 28, 38, 49, 62, ?", "70"),
        ("3, 6, ?, 24, 48", "12"),
        ("?, 10, 17, 26, 37, 50", "5"),
        ("5, 8, 11, 14, ?, ?", "17, 20"),
        ("1000, 100, 10, ?", "1"),
        ("1.01, 2.02, 3.04, 5.07, ?, 13.16", "8.11"),
        ("1.8, 1.9, 1.10, 1.11, ?", "1.12"),
        ("1, 16, 27, 16, 5, ?", "1"),
        ("8, 6, 9, 23, 87, ?", "429"),
        ("10, 11, 26, 87, 364, ?", "1845"),
        ("2, 3, 6, 8, 24, 27, ?", "108"),
        ("3, 11, 67, 629, ?", "7781"),
        ("4, 27, 625, ?", "16807"),
        ("1/2, 2/3, 6/5, 30/11, ?", "330/41"),
        ("2/3, 1/4, 2/5, 1/9, 2/7, ?", "1/16"),
        ("1/4, 2/5, 5/7, 1, 17/14, ?", "26/19"),
        ("4, 5, 7, 9, 13, 21, ?", "53"),
        ("7, 19, 2, 40, 2, 19, ?", "7"),
        ("83, 2, 5, 11, 23, 47, ?", "95"),
        ("6561, 81, 9, ?", "3"),
        ("3, 4, 19, 99, 1999, ?", "199999"),
        ("5, 2, 7, 1, 15, 25, 48, 89, ?", "177"),
        ("9, 4, 6, 13, 10, 19, 23, ?", "29"),
        ("868, 688, 544, 216, ?", "126"),
        ("13, 24, 44, 80, 144, 256, ?", "448"),
        ("3, 7, 58, 2, 5, 29, 4, 1, 17, 6, 3, ?", "45"),
        ("725, 8410, 9815, 101620, ?", "113225"),
        ("58314, 83145, 31458, 14583, ?", "45831"),
        ("472, 958, 147, 295, 814, ?", "729"),
        ("0.9, 0.99, 0.999, ?", "0.9999"),
        ("71, 18, 45, 3, 10, 52, 25, ?", "78"),
        ("4, 9, 27, 20, 25, 75, 68, 73, ?", "219"),
        ("10, 11, 75, 318, 574, ?", "699"),
    ],
)
def test_mdl_solves_open_questions(stem, expected):
    assert mdl.solve_series(make_series(stem)).text == expected


def test_mdl_solves_random_recurrences_with_any_blank_index():
    rng = random.Random(0)
    for _ in range(25):
        terms, factor, constant = [rng.randint(2, 9)], rng.choice([2, 3, 4]), rng.randint(1, 5)
        for _ in range(5):
            terms.append(factor * terms[-1] + constant)
        blank_index = rng.randrange(1, 6)
        stem = ", ".join("?" if i == blank_index else str(term) for i, term in enumerate(terms))
        assert mdl.solve_series(
            make_series(stem, *(str(terms[blank_index] + d) for d in (-2, 0, 1, 3)))
        ).option_numbers == (2,), stem


def test_mdl_solves_random_series_with_varying_multiplier_and_addend():
    rng = random.Random(0)
    for _ in range(10):
        terms, multiplier = [rng.randint(5, 20)], rng.randint(1, 3)
        addend, step = rng.randint(-3, 3), rng.choice([-1, 1, 2])
        for i in range(6):
            terms.append(terms[-1] * (multiplier + i) + addend + step * i)
        assert mdl.solve_series(make_series(", ".join(map(str, terms[:-1])))).text == str(terms[-1]), terms


def test_common_trait_selects_option_without_rule():
    answer = mdl.solve_series(make_series("7919, 13, 104729, 541, ?", "91", "3571", "1001"))
    assert (answer.text, answer.explanation) == ("3571", "a guess: no clear rule, but every term is prime")


def test_digit_sum_rule_selects_option():
    answer = mdl.solve_series(make_series("1011, 402, 7020, 93, 2256, ?", "8117", "5643", "930"))
    assert answer.text == "5643" and answer.explanation.startswith("a guess") and "digit sums" in answer.explanation


def test_smoothness_fallback_is_reported_as_guess():
    answer = mdl.solve_series(make_series("1013, 2071, 4157, 8232, 16519, ?", "17002", "33107", "90210"))
    assert (answer.text, answer.explanation) == ("33107", "a guess: no clear rule, but it fits the trend best")


def test_agreeing_rule_and_pattern_are_not_reported_as_guess():
    assert mdl.solve_series(make_series("0, 0, 0, 0, ?", "0", "1")).explanation == "always 0"


def test_rapidly_decreasing_series_is_solved_backwards():
    answer = mdl.solve_series(make_series("2090918, 1446, 38, 6, ?", "1", "2", "4"))
    assert answer.text == "2" and answer.explanation.startswith("backwards")


@pytest.mark.parametrize(
    ("arguments", "expected_answer", "expected_explanation"),
    [
        (["Which number is the odd one out: 3, 5, 7, 9, 11?"], "9", "without it, primes"),
        (["Which number doesn't belong? 2 4 6 7 8 10 ?"], "7", "without it"),
        (["Find the wrong number in the series 4, 7, 11, 17, 22, 29"], "17", "it should be 16"),
        (["Which does not fit? 9, 8, 16, 32, 64"], "9", "it should be 4"),
        (["Which does not fit? $5, $10, $15, $20, $26"], "$26", "it should be $25"),
        (["Odd one out: 144, 25, 72, 9, 400, 36"], "72", "each of the others is a square"),
        (["Which letter does not fit? A, C, E, F, I"], "F", "it should be G"),
        (["Which is the odd one out?", "--options", "a) 49 b) 16 c) 30 d) 81"], "30 (option 3)", "a square"),
        (["Which does not fit? 1, 8, 27, 65, 125", "--options", "8", "65"], "65 (option 2)", "64"),
        (["Which does not fit? 2, 4, 6, 8, 10"], "No answer: simplest finds nothing that fits.", "Read as"),
    ],
)
def test_solve_finds_misfit(arguments, expected_answer, expected_explanation):
    answer, explanation, *_ = run_cli("iq", "solve", *arguments).splitlines()
    assert answer == expected_answer and expected_explanation in explanation


def test_options_disambiguate_competing_rules():
    assert mdl.solve_series(make_series("1, 2, 4, ?", "8", "30", "41")).text == "8"
    assert mdl.solve_series(make_series("1, 2, 4, ?", "30", "7", "41")).text == "7"


@pytest.mark.parametrize(
    ("stem", "expected"),
    [("1, " * 41 + "?", "40 terms"), (f"1, 2, {10**31}, ?", "30 digits"), ("1, ?", "at least 3 terms")],
)
def test_input_outside_limits_is_rejected(stem, expected):
    with pytest.raises(ParseError, match=expected):
        make_series(stem)


def test_maximum_size_input_is_solved():
    assert mdl.solve_series(make_series(" ".join(str(10**29 + n * n) for n in range(39)))).text == str(10**29 + 39**2)


def test_solve_prints_rule_and_accepts_all_option_syntaxes():
    assert run_cli("iq", "solve", "1, 2, 5, 26, ?").splitlines() == [
        "677",
        "simplest: a(n) = a(n-1)^2 + r(n), where r is always 1",
        "Read as: 1, 2, 5, 26, ?",
    ]
    for options in (["-8", "-16", "16"], ["-8, -16, 16"], ["-8", "--options", "-16", "--options", "16"]):
        assert run_cli("iq", "solve", "-1, -2, -4, -8, ?", "--options", *options).startswith("-16 (option 2)")
    assert "No solver" in run_cli_expecting_error("iq", "solve", "Who wrote the first long novel?")


def test_oeis_matches_complete_terms_in_lowest_a_number(tmp_path):
    lines = "# OEIS\r\nA000009 ,5,1,2,3,9,\r\nA000002 ,11,2,3,7,\r\nA000005 ,0,1,2,3,4,\r\n"
    (tmp_path / "stripped.gz").write_bytes(gzip.compress(lines.encode()))
    table = baselines.read_oeis(tmp_path / "stripped.gz")
    assert baselines.solve_with_oeis(table, make_series("1, 2, 3, ?"))[:2] == ("4", "OEIS A000005")
    assert baselines.solve_with_oeis(table, make_series("5, ?, 2, 3")).text == "1"
    assert baselines.solve_with_oeis(table, make_series("7, 7, 7, ?")) is None


@pytest.mark.parametrize("solver", [baselines.solve_semi_analytic, baselines.solve_with_sympy])
def test_symbolic_baselines_solve_simple_recurrences(solver):
    for stem, expected in (
        ("2, 6, 18, 54, 162, ?", "486"),
        ("1, 3, 4, 7, 11, 18, ?", "29"),
        ("2, 4, 7, 11, 16, 22, ?", "29"),
    ):
        assert solver(make_series(stem)).text == expected


def test_network_selects_nearest_option_independently_of_batch():
    series = make_series("10, 14, 18, 22, 26, 30, ?", "12", "34", "60")
    (single_answer,), batch_answers = (
        baselines.solve_with_networks([series]),
        baselines.solve_with_networks([make_series("9 8 7 6 5 4 3 2"), make_series("? 1 2 3"), series]),
    )
    assert single_answer.option_numbers == (2,) and batch_answers[2] == single_answer and batch_answers[1] is None


def test_maiq_held_out_accuracy_meets_threshold(real_data, tmp_path):
    questions = [question for question in read_bank(real_data / "maiq") if question.kind == "sequence"]
    write_xml(questions[::4], tmp_path / "sample.xml")  # the full split takes four times as long
    command = ["iq", "evaluate", tmp_path / "sample.xml", "--solver", "simplest", "--held-out", "--json"]
    (result,) = json.loads(run_cli(*command))["results"]
    assert 40 < result["questions"] < 70 and result["accuracy"] >= 0.7
