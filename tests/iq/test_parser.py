from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ncd.iq.question import Question, split_options
from ncd.iq.sequences.parser import parse_series
from ncd.iq.verbal.parser import parse_choices
from tests.commands import run_cli, run_cli_expecting_error

EXPECTED_ANSWERS = {
    "0.7, 0.8, 0.9, ?": "1.0",
    "0.1, 0.01, 0.001, ?": "0.0001",
    "2.7, 2.8, 2.9, ?, 3.1": "3.0",
    "0.2, 0.4, 0.8, ?": "1.6",
    "1,000, 2,000, 3,000, ?": "4,000",
    "125, 250, 500, 1,000, ?": "2,000",
    "250, 500, 1.000, 2.000, ?": "4000",
    "1,000,000, 100,000, 10,000, ?": "1,000",
    "100,200,300,400,?": "500",
    "2,4, 8, 16, 32, ?": "64",
    "6, 24, 60,120, 210, ?": "336",
    "0,5; 1,0; 1,5; 2,0; ?": "2.5",
    "0,5, 1, 1,5, 2, ?": "2.5",
    "1; 1,125; 1,250; 1,375; ?": "1.5",
    "1², 2², 3², 4², ?": "25",
    "10⁻¹, 10⁻², 10⁻³, ?": "1/10000",
    "1½, 2, 2½, 3, ?": "3½",
    "1 1/2, 2, 2 1/2, 3, ?": "3 1/2",
    "1 1/2 2 2 1/2 3 ?": "3 1/2",
    "1 1 1/2 2 2 1/2 ?": "3",
    "1 1/2 2 ? 3 3 1/2": "2 1/2",
    "4 2 1 1/2 ?": "1/4",
    "1 1/2 1/4 1/8 ?": "1/16",
    "What is the next odd number? 1, 3, 5": "7",
    "8, 4, 2, 1, (1/2), ?": "1/4",
    "[2, 4, 8, 16, ?]": "32",
    "4, 9, 14, 19, ...?": "24",
    "4, 9, ?, 19, 24?": "14",
    "4, 9, x, 19, 24": "14",
    "3 ... 6 ... 12 ... 24 ... ?": "48",
    "3…6…?…24…48": "12",
    "2 4 ... 8 ... 12": "6, 10",
    "1 2 3\n4 5 6\n7 8 ?": "9",
    "1 / 2, 1 / 4, 1 / 8, ?": "1/16",
    "Which number is not part of the series: 4, 8, 12, 16, 21?": "21",
    "Which number isn't in the pattern? 4, 8, 12, 17, 20": "17",
    "Which number should not be here? 4, 8, 13, 16, 20": "13",
    "Find the element in the blank: 2, 4, 6, ?": "8",
    "2, 4, 8, ?\n10 12 14 16": "16",
    "2 - 4 - 8 - 16 - ?": "32",
    "Question 3: 2, 4, 8, 16, ?": "32",
    "Riddle 3 2, 4, 8, 16, ? (2 marks)": "32",
    "2, 4, 8, ? Options: 10, 12, 14, 16, 18": "16",
    "What are the next two numbers? 2, 4, 6, 8": "10, 12",
    "$1,000, $2,000, $4,000, $?": "$8,000",
    "5 kg, 10 kg, ? kg, 20 kg": "15 kg",
    "1 day, 2 days, 4 days, 8 days, ?": "16 days",
}
EXPECTED_ERRORS = {
    "Which number is the odd one out: 3, 5, 8?": "found 3 terms; give 4 to 16",
    "What should replace the wrong one in the following number series? 2, 4, 7, 8": "does not ask for the next term",
    "1 1/2 2": "separate them with commas",
    "What is the 10th term of the sequence 2, 4, 6, 8, ...?": "does not ask for the next term",
    "What is the sum of 1, 2, 3, 4?": "No solver",
    "2 : 4 :: 3 : ?": "analogies between numbers",
    "1,000,2,000,3,000,?": "separate the terms with semicolons",
    "250 g, 500 g, 1 kg, 2 kg, ?": "units differ (g, kg)",
    "250, 500, 1k, 2k, ?": "units differ",
    "2+1, 4, 8, 16, ?": "'2+1' is not a valid term",
    "2, 4, 8, 16, thirty-two, ?": "'thirty-two' is not a valid term",
    "2, 4, 6, ..., 20, ?": "omits terms",
    "1, 2, 3, ? and also 5, 6, 7, ?": "more than one series",
    "2 4 6 / 3 5 8 / 4 7 ?": "grid of 3 rows of 3",
    "2,4,6/3,5,8/4,7,?": "grid of 3 rows of 3",
    "2 4 6; 3 5 8; 4 7?": "grid of 3 rows of 3",
    "[1 2 3] [2 3 1] [3 1 ?]": "grid of 3 rows of 3",
    "[1 2 3] [? 3 1] [3 1 2]": "grid of 3 rows of 3",
    "Complete grid 2:\n| 1 | 2 | 3 |\n| 2 | 3 | 1 |\n| 3 | 1 | ? |": "grid of 3 rows of 3",
    "Which does not fit? (2, 4), (3, 9), (4, 15), (5, 25)": "grid of 4 rows of 2",
    "9^99, 2, 3, ?": "30 digits",
}


@pytest.mark.parametrize(("stem", "expected"), EXPECTED_ANSWERS.items())
def test_solve_answers_in_notation_of_stem(stem, expected):
    assert run_cli("iq", "solve", stem).splitlines()[0] == expected


@pytest.mark.parametrize(("stem", "expected"), EXPECTED_ERRORS.items())
def test_invalid_or_ambiguous_stem_error_states_cause(stem, expected):
    assert expected in run_cli_expecting_error("iq", "solve", stem)


def test_solve_prints_parsed_terms():
    assert run_cli("iq", "solve", "Q1. 62½, 5³, 250.0, ?, 1,000").endswith("as: 125/2, 125, 250.0, ?, 1000\n")


@pytest.mark.parametrize(
    "options",
    [
        ["A. 750", "B. 1000"],
        ["a) 750", "b) 1,000"],
        ["1) 750", "2) 1000"],
        ["A.", "750", "B.", "1000"],
        ["(a) 750 (b) 1000 (c) none of these"],
        ["750, 1,000, 1,250"],
        ["750,", "1 000"],
    ],
)
def test_options_accept_labels_and_any_notation(options):
    assert run_cli("iq", "solve", "125, 250, 500, ?", "--options", *options).startswith("1000 (option 2)")


def test_options_form_mixed_numbers_only_if_stem_has_them():
    assert run_cli("iq", "solve", "1 1/2 2 2 1/2 3 ?", "--options", "3 3 1/2 4").startswith("3 1/2 (option 2)")
    assert run_cli("iq", "solve", "8 4 2 1 ?", "--options", "3 1/2 4").startswith("1/2 (option 2)")


def test_invalid_option_is_rejected():
    assert "'2*8' is not a valid term" in run_cli_expecting_error("iq", "solve", "2, 4, 8, ?", "--options", "10", "2*8")
    assert "units differ" in run_cli_expecting_error("iq", "solve", "2 m, 4 m, 8 m, ?", "--options", "10 m", "1600 cm")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["A. barn B. horse"], ["barn", "horse"]), (["a barn", "a horse"], ["a barn", "a horse"])],
)
def test_option_labels_are_stripped_but_articles_are_preserved(arguments, expected):
    question = Question("test", "1", "analogy", "kitten is to cat as foal is to", split_options(arguments))
    assert [choice.words[-1] for choice in parse_choices(question)] == expected


def make_grouped_notation(thousands):
    return lambda n: (f"{n:,}".replace(",", thousands), n)


def make_decimal_notation(decimal, thousands=""):
    translation = str.maketrans({".": decimal, ",": thousands})
    return lambda n: (f"{n / 100:,.2f}".translate(translation), Fraction(n, 100))


def make_mixed_notation(fractions):
    return lambda n: (
        f"{'-' if n < 0 else ''}{abs(n) // 4 + 1}{fractions[abs(n) % 4]}",
        Fraction(n + (-4 if n < 0 else 4), 4),
    )


ALL_SEPARATORS = [", ", "; ", ";", " ", ",", " → ", "\uff0c"]
# (function from an integer to a term's text and value, separators that are valid between such terms)
NOTATIONS = [
    (lambda n: (str(n), n), ALL_SEPARATORS),
    (lambda n: (str(n).replace("-", "\u2212"), n), ALL_SEPARATORS),
    (lambda n: (f"({n}/7)", Fraction(n, 7)), ALL_SEPARATORS),
    (lambda n: (f"{abs(n)}²", n * n), ALL_SEPARATORS),
    (lambda n: (f"({n})^3", n**3), ALL_SEPARATORS),
    (lambda n: (f"{n}e-2", Fraction(n, 100)), ALL_SEPARATORS),
    (make_decimal_notation("."), ALL_SEPARATORS),
    (make_decimal_notation(","), ["; ", ";", " "]),
    (make_decimal_notation(".", ","), [", ", "; ", " "]),
    (make_decimal_notation(",", "."), ["; ", " "]),
    (make_grouped_notation("'"), ALL_SEPARATORS),
    (lambda n: make_grouped_notation(",")(n * 1000), [", ", "; ", " "]),
    (lambda n: make_grouped_notation(" ")(n * 1000), [", ", "; "]),
    (make_mixed_notation(["", "¼", "½", "¾"]), ALL_SEPARATORS),
    (make_mixed_notation(["", " 1/4", " 1/2", " 3/4"]), [", ", "; "]),
]
UNITS = ["{}", "${}", "{} €", "{} kg", "{}%", "{}°C"]
STEM_TEMPLATES = [
    "{}",
    "Question 3: {}",
    "12. {}",
    "Q7) {}",
    "What is missing? {}",
    "{} (2 marks)",
    "[{}]",
    "Part 2\n{}",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.data())
def test_series_round_trips_through_every_notation(data):
    def draw_element(choices):
        return data.draw(st.sampled_from(choices))

    notation, separators = draw_element(NOTATIONS)
    unit = draw_element(UNITS)
    terms = [notation(n) for n in data.draw(st.lists(st.integers(-999_999, 999_999), min_size=3, max_size=8))]
    texts, expected = [unit.format(text) for text, _ in terms], [value for _, value in terms]
    blank_index = data.draw(st.integers(0, len(texts)))
    texts.insert(blank_index, draw_element(["?", "__", "( )", "(?)"]))
    expected.insert(blank_index, None)
    stem = draw_element(STEM_TEMPLATES).format(draw_element(separators).join(texts))
    assert parse_series(Question("test", "1", "sequence", stem)).numbers == expected, stem
