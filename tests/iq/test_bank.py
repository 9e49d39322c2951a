import json
import resource
import subprocess
import sys

import pytest

from ncd.iq.bank import read_bank
from ncd.iq.benchmark import is_held_out
from ncd.iq.question import Question
from tests.commands import ROOT, run_cli, run_cli_expecting_error, start_python, wait_for_exit
from tests.factories import read_directory, write_archive

RUN_IQ = "from ncd.cli.iq import run_iq_command; run_iq_command()"
QUESTIONS = [
    ({"stem": "2,4,6,8,?", "options": ["9", "10", "11", "12"]}, [2]),
    ({"stem": "1/2 1 3/2 2 ?", "options": []}, "2.5"),
    ({"stem": "3,6,9,12,?", "options": ["15", "16"]}, [2]),
    ({"stem": "1, ?", "options": []}, "2"),
    ({"stem": "Which differs?", "options": ["![](media/a.png)", "![](media/b.png)"]}, [1]),
    ({"stem": "Is 2 < 3 & 4 > 1?\r\nSay é.", "options": ["TRUE", "FALSE"]}, [1]),
]


@pytest.fixture
def maiq_directory(tmp_path):
    files = {
        "public.config.json": {"test_suites": {"seq": ["seq-public", "seq-private"], "verbal": ["mixed"]}},
        "seq-private.json": [{"id": 0, "stem": "5,10,15,20,?", "options": ["20", "25"], "category": ""}],
    }
    for suite, entries in (("seq-public", QUESTIONS[:4]), ("mixed", QUESTIONS[4:])):
        files[f"{suite}.json"] = [{**question, "id": i, "category": "verbl"} for i, (question, _) in enumerate(entries)]
        files[f"{suite}.answer.json"] = {
            i: {"answer": answer, "hint": "a <b>"} for i, (_, answer) in enumerate(entries)
        }
    (tmp_path / "data").mkdir()
    for name, value in files.items():
        (tmp_path / "data" / name).write_text(json.dumps(value), encoding="utf-8-sig")
    return tmp_path / "data"


def test_directory_archive_and_xml_contain_same_questions(maiq_directory, tmp_path):
    questions = read_bank(maiq_directory)
    assert [question.kind for question in questions] == ["sequence"] * 5 + ["diagram", "other"]
    files = {f"v1/data/{name}": data for name, data in read_directory(maiq_directory).items()} | {
        "v1/data/._public.config.json": b"\0"
    }
    run_cli("iq", "convert", write_archive(tmp_path / "maiq.tar.gz", files), "--out", tmp_path / "bank.xml")
    assert read_bank(tmp_path / "maiq.tar.gz") == read_bank(tmp_path / "bank.xml") == questions


def test_evaluate_reports_counts_and_skips_solver_without_resource(maiq_directory):
    command = ["iq", "evaluate", maiq_directory, "--solver", "simplest", "--solver", "oeis"]
    report = json.loads(run_cli(*command, "--json"))
    (result,) = report["results"]
    assert (result["solver"], result["kind"], result["questions"], result["correct"]) == ("simplest", "sequence", 4, 2)
    metrics_by_form = {
        name: (row["correct"], row["questions"], row["guessing"]) for name, row in result["by_form"].items()
    }
    assert metrics_by_form == {
        "open": (1, 2, 0),
        "multiple choice": (1, 2, 0.375),
        "2 options": (0, 1, 0.5),
        "4 options": (1, 1, 0.25),
    }
    assert report["without_answer"] == 1 and report["questions"]["diagram"] == 1
    assert "--oeis" in run_cli(*command) and "55.1" in run_cli(*command)
    assert "seq-public 3: expected at least 3 terms, found 1" in run_cli(
        "iq", "evaluate", maiq_directory, "--list-unparsed"
    )


def test_submit_writes_every_question_and_rejects_existing_files(maiq_directory, tmp_path):
    run_cli("iq", "submit", maiq_directory, "--out", tmp_path / "out")
    actual = {
        name: [entry["answer"] for entry in json.loads(data).values()]
        for name, data in read_directory(tmp_path / "out").items()
    }
    assert actual == {
        "mixed.answer.json": [[], []],
        "seq-private.answer.json": [[2]],
        "seq-public.answer.json": [[2], "5/2", [1], ""],
    }
    assert "already exists" in run_cli_expecting_error("iq", "submit", maiq_directory, "--out", tmp_path / "out")


def test_corrupt_bank_error_names_file(maiq_directory, tmp_path):
    (tmp_path / "bank.xml").write_text("<bank><question>")
    assert "bank.xml" in run_cli_expecting_error("iq", "evaluate", tmp_path / "bank.xml")
    assert "does not exist" in run_cli_expecting_error("iq", "evaluate", tmp_path / "absent")
    (maiq_directory / "mixed.json").write_text("[{")
    assert "mixed.json" in run_cli_expecting_error("iq", "evaluate", maiq_directory)
    (maiq_directory / "mixed.json").unlink()
    assert "is missing mixed.json" in run_cli_expecting_error("iq", "evaluate", maiq_directory)


def write_xml_bank(directory, *questions, header=""):
    path = directory / "bank.xml"
    path.write_text(f"{header}<bank>{''.join(questions)}</bank>")
    return path


def make_question_xml(key, question_id="1", stem="3, 7, 15, 31, ?", options="<option>47</option><option>63</option>"):
    return f'<question id="{question_id}"><stem>{stem}</stem>{options}{key}</question>'


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (make_question_xml("<key>63</key>"), "key 63 is out of range for 2 options"),
        (make_question_xml("<key>0</key>"), "1-based option number"),
        (make_question_xml("<key>B</key>"), "key 'B' is not an option number"),
        (make_question_xml("<key>63</key>", options=""), "out of range for 0 options"),
        (make_question_xml("<answer>2</answer>"), "answer '2' does not match any option"),
        (make_question_xml("<key>1</key><key>2</key>"), "found 2 <key> elements"),
        (make_question_xml("<key>2</key>", stem="1, 2<sup>2</sup>, 9, 16, ?"), "<stem> contains nested elements"),
        ("<Question><stem>1, 2, 3, ?</stem></Question>", "unknown element <Question>"),
        (make_question_xml("<answer>63</answer>", options="<choice>63</choice>"), "unknown element <choice>"),
        (make_question_xml("", options="<options><Option>63</Option></options>"), "unknown element <Option>"),
        (make_question_xml("<Key>2</Key>"), "unknown element <Key>"),
        (make_question_xml(make_question_xml("")), "unknown element <question> in <question>"),
        (make_question_xml("", options='<option correct="true">63</option>'), "unknown attribute 'correct'"),
        (make_question_xml("", options="47, 63"), "text '47, 63' is directly in <question>"),
    ],
)
def test_invalid_xml_question_is_rejected(tmp_path, entry, expected):
    message = run_cli_expecting_error(
        "iq", "evaluate", write_xml_bank(tmp_path, make_question_xml("<key>2</key>", "0"), entry)
    )
    assert expected in message and "Question 2 of" in message


def test_answer_key_is_parsed_in_question_notation(tmp_path):
    bank = write_xml_bank(
        tmp_path,
        make_question_xml("<answer>63</answer>"),
        make_question_xml("<key>2</key>", options="<options><option>a) 47</option><option>b) 63</option></options>"),
        make_question_xml("<answer>1,000</answer>", stem="125, 250, 500, ?", options=""),
        make_question_xml("<answer>2,125</answer>", stem="1,75; 1,875; 2; ?", options=""),
        make_question_xml("<answer>3.5</answer>", stem="1½, 2, 2½, 3, ?", options=""),
        make_question_xml("<answer>20</answer>", stem="$5, $10, $15, ?", options=""),
        make_question_xml("<answer>-63</answer>", options=""),
    )
    (result,) = json.loads(run_cli("iq", "evaluate", bank, "--solver", "simplest", "--json"))["results"]
    assert (result["questions"], result["correct"]) == (7, 6)


def test_misfit_is_scored_against_answer_key(tmp_path):
    stem = "Which does not fit? 1,000, 2,000, 3,000, 4,500, 5,000"
    bank = write_xml_bank(
        tmp_path, *(make_question_xml(f"<answer>{key}</answer>", stem=stem, options="") for key in (4500, 5000))
    )
    (result,) = json.loads(run_cli("iq", "evaluate", bank, "--solver", "simplest", "--json"))["results"]
    assert (result["kind"], result["questions"], result["correct"]) == ("misfit", 2, 1)


def test_held_out_split_has_half_of_verbal_questions_and_groups_duplicates():
    words = [first + second for first in "abcdefghij" for second in "klmnopqrst"]
    original_splits = [is_held_out(Question("a", "1", "synonym", word, ("up", "down"))) for word in words]
    duplicate_splits = [is_held_out(Question("b", "2", "other", f"{word.upper()}?", ("Down", "up"))) for word in words]
    assert original_splits == duplicate_splits and 35 < sum(original_splits) < 65


def test_out_of_range_maiq_key_is_not_scored(maiq_directory):
    keys = json.loads((maiq_directory / "seq-public.answer.json").read_bytes())
    (maiq_directory / "seq-public.answer.json").write_text(json.dumps(keys | {"0": {"answer": [10]}}))
    report = json.loads(run_cli("iq", "evaluate", maiq_directory, "--solver", "simplest", "--json"))
    assert (report["without_answer"], report["results"][0]["questions"]) == (2, 3)


def test_misnamed_maiq_field_is_rejected(maiq_directory):
    (maiq_directory / "seq-private.json").write_text(json.dumps([{"id": 0, "stem": "1, 2, 3", "choices": ["4", "5"]}]))
    assert "unknown field choices" in run_cli_expecting_error("iq", "evaluate", maiq_directory)


def test_duplicate_ids_are_rejected(maiq_directory, tmp_path):
    bank = write_xml_bank(tmp_path, make_question_xml("", "7"), make_question_xml("", "7"))
    assert "2 questions with id 7" in run_cli_expecting_error("iq", "submit", bank, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (maiq_directory / "seq-private.json").write_text(
        json.dumps([{"id": 0, "stem": "1, 2, 3"}, {"id": "0", "stem": ""}])
    )
    assert "id 0 in suite seq-private" in run_cli_expecting_error("iq", "evaluate", maiq_directory)
    (maiq_directory / "seq-public.answer.json").write_text('{"0": {"answer": [1]}, "0": {"answer": [2]}}')
    assert "duplicate key '0'" in run_cli_expecting_error("iq", "evaluate", maiq_directory)


@pytest.mark.parametrize("encoding", ["ANSI", "shift_jis", "hex"])
def test_unsupported_xml_encoding_is_rejected(tmp_path, encoding):
    bank = write_xml_bank(tmp_path, make_question_xml(""), header=f'<?xml version="1.0" encoding="{encoding}"?>')
    assert "Save it as UTF-8" in run_cli_expecting_error("iq", "evaluate", bank)


def test_write_failure_preserves_bank_and_removes_partial_submission(tmp_path):
    second_suite = [make_question_xml("", str(i)).replace("<question", '<question suite="long"') for i in range(30)]
    bank = write_xml_bank(tmp_path, make_question_xml(""), *second_suite)
    (tmp_path / "old-bank.xml").write_text("<bank/>")
    original_files = read_directory(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        convert_error = run_cli_expecting_error("iq", "convert", bank, "--out", tmp_path / "old-bank.xml")
        submit_error = run_cli_expecting_error("iq", "submit", bank, "--out", tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "bank.xml: File too large" in convert_error and "long.answer.json" in submit_error
    assert read_directory(tmp_path) == original_files


def test_convert_writes_to_pipe(maiq_directory, tmp_path):
    command = ["iq", "convert", maiq_directory, "--out"]
    piped = subprocess.run([sys.executable, "-c", RUN_IQ, *command[1:], "/dev/stdout"], cwd=ROOT, capture_output=True)
    run_cli(*command, tmp_path / "bank.xml")
    assert piped.stdout == (tmp_path / "bank.xml").read_bytes()


def test_package_imports_only_file_io_and_error_modules():
    loaded_modules = wait_for_exit(
        start_python("-c", "import ncd.iq.benchmark, ncd.iq.bank, sys; print(*sys.modules)")
    ).split()
    project_modules = {
        name for name in loaded_modules if name.startswith(("ncd.", "pipeline.")) and not name.startswith("ncd.iq")
    }
    assert project_modules == {"pipeline.errors", "pipeline.atomic_io"}


def test_real_release_loads_every_question(real_data):
    suites = list((real_data / "maiq").glob("*public.json"))
    assert len(read_bank(real_data / "maiq")) == sum(len(json.loads(path.read_bytes())) for path in suites)
