"""The `ncd iq` commands. Each imports its dependencies lazily, so that `ncd --help` does not import NumPy."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ncd.cli.base import OUTPUT_DIRECTORY, OUTPUT_FILE, Command, LocationType
from pipeline.atomic_io import is_standard_output

_PATH = click.Path(path_type=Path)
_BANK = LocationType(pattern="*.json")
_FILE = click.Path(path_type=Path, exists=True, dir_okay=False)
_SOLVERS = "simplest, oeis, semi-analytic, ann, sympy; lexicon, sentence-model, vectors, retrofitted, dual-space"


def _add_resource_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--function-space", type=_FILE, help="Word vector file for dual-space's function similarity."),
        click.option("--domain-space", type=_FILE, help="Word vector file for dual-space's domain similarity."),
        click.option("--vectors", type=_FILE, help="Word2Vec, GloVe or Numberbatch file."),
        click.option("--oeis", type=_FILE, help="The OEIS file stripped.gz."),
        click.option("--language-model", help="Flan-T5 model name or directory.  [default: google/flan-t5-large]"),
        click.option("--model", help="sentence-transformers model name or directory.  [default: all-mpnet-base-v2]"),
        click.option("--wordnet", type=_PATH, default="/usr/share/wordnet", envvar="WNSEARCHDIR", show_default=True),
    ):
        function = option(function)
    return function


def _resolve_solver_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return `names` validated and without duplicates, or all solver names if it is empty."""
    from ncd.iq.solvers import KINDS_BY_SOLVER

    for name in names:
        if name not in KINDS_BY_SOLVER:
            raise click.ClickException(f"Unknown --solver {name}. Use one of {', '.join(KINDS_BY_SOLVER)}.")
    return tuple(dict.fromkeys(names or KINDS_BY_SOLVER))


class _IqGroup(click.Group):
    command_class = Command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            from ncd.iq.solvers import make_missing_package_error

            raise make_missing_package_error(error) from None
        except EOFError as error:
            raise click.ClickException(f"An input file is truncated ({error}). Download it again.") from None


@click.group("iq", cls=_IqGroup)
def run_iq_command() -> None:
    """Solve verbal and number-sequence IQ questions."""


@run_iq_command.command("evaluate")
@click.argument("bank", type=_BANK, required=False)
@click.option("--solver", "names", multiple=True, help=f"Solver to run; repeatable: {_SOLVERS}.  [default: all]")
@click.option("--held-out", is_flag=True, help="Use only the split of the bank on which no solver was tuned.")
@click.option("--list-unparsed", is_flag=True, help="List the questions that cannot be parsed, without solving.")
@click.option("--json", "as_json", is_flag=True, help="Print only a JSON object.")
@_add_resource_options
def run_evaluate_command(
    bank: Path | None, names: tuple[str, ...], held_out: bool, list_unparsed: bool, as_json: bool, **resources: Any
) -> None:
    """Compare solvers on BANK: a MAIQ directory or tar.gz, an XML bank, or by default the built-in questions."""
    from ncd.iq.bank import BUILTIN_BANK_PATH, read_bank
    from ncd.iq.benchmark import compare_solvers, format_report, is_held_out
    from ncd.iq.solvers import SolverSuite

    questions = read_bank(bank or BUILTIN_BANK_PATH)
    if held_out:
        questions = list(filter(is_held_out, questions))
    report = compare_solvers(questions, SolverSuite(**resources), () if list_unparsed else _resolve_solver_names(names))
    if as_json:
        click.echo(json.dumps(report, indent=1))
    elif list_unparsed:
        for entry in report["unparsed"]:
            click.echo(f"{entry['suite']} {entry['id']}: {entry['reason']}: {entry['stem']!r}")
    else:
        click.echo(format_report(report))


@run_iq_command.command(
    "solve", context_settings={"ignore_unknown_options": True}
)  # a series or an option may start with "-"
@click.argument("stem")
@click.argument("extra_args", nargs=-1, metavar="")
@click.option("--options", multiple=True, help="Answer options: --options 4 8 15, or --options '4, 8, 15'.")
@click.option("--solver", help="Solver to run.  [default: simplest for numbers, lexicon for words]")
@_add_resource_options
def run_solve_command(
    stem: str, extra_args: tuple[str, ...], options: tuple[str, ...], solver: str | None, **resources: Any
) -> None:
    """Answer the question STEM, and explain the answer."""
    from ncd.iq.parser import detect_kind, parse_question
    from ncd.iq.question import NUMERIC_KINDS, SOLVABLE_KINDS, ParseError, Question, split_options
    from ncd.iq.sequences.parser import rejoin_mixed_numbers
    from ncd.iq.solvers import KINDS_BY_SOLVER, SolverSuite

    if unexpected := [argument for argument in extra_args if argument.startswith("--") or not options]:
        hint = "Quote the question, and list the answer options after --options."
        raise click.ClickException(f"Unexpected argument {unexpected[0]}. {hint}")
    option_arguments = (*options, *extra_args)
    options = split_options(option_arguments)
    if not any(separator in "".join(option_arguments) for separator in ",;"):
        options = rejoin_mixed_numbers(stem, options)
    if (kind := detect_kind(stem, options)) not in SOLVABLE_KINDS:
        hint = 'Use a form such as "2, 4, 8, ?", "A is to B as C is to", "odd one out", "opposite of" or one word.'
        raise click.ClickException(f"No solver supports the question {stem!r}. {hint}")
    question = Question("typed", "1", kind, stem, options)
    try:
        parsed = parse_question(question)
    except ParseError as error:
        raise click.ClickException(f"Cannot parse the {kind} question {stem!r}: {error}.") from None
    solvers = SolverSuite(**resources)
    (solver,) = _resolve_solver_names((solver or solvers.get_default_solver(kind),))
    if kind not in KINDS_BY_SOLVER[solver]:
        raise click.ClickException(f"--solver {solver} does not support {kind} questions. Remove --solver.")
    (answer,) = solvers.solve_questions(solver, [question])
    if answer is None:
        click.echo(f"No answer: {solver} finds nothing that fits.")
    else:
        selection = f" (option {' and '.join(map(str, answer.option_numbers))})" if answer.option_numbers else ""
        click.echo(f"{answer.text}{selection}\n{solver}: {answer.explanation}")
    if kind in NUMERIC_KINDS:
        click.echo(f"Read as: {parsed}")


@run_iq_command.command("submit")
@click.argument("bank", type=_BANK)
@click.option(
    "--out", "output_directory", type=OUTPUT_DIRECTORY, required=True, help="Directory for <suite>.answer.json files."
)
@_add_resource_options
def run_submit_command(bank: Path, output_directory: Path, **resources: Any) -> None:
    """Write a MAIQ submission for BANK with the default solvers."""
    from ncd.iq.bank import read_bank, validate_submission, write_submission
    from ncd.iq.solvers import SolverSuite

    questions, solvers = read_bank(bank), SolverSuite(**resources)
    validate_submission(questions, bank, output_directory)  # before solving, which is slow
    columns = [solvers.solve_questions(solvers.get_default_solver(kind), questions) for kind in ("sequence", "analogy")]
    answers = [numeric or verbal for numeric, verbal in zip(*columns, strict=True)]
    write_submission(questions, answers, output_directory)
    click.echo(f"{output_directory}: {sum(map(bool, answers)):,} of {len(questions):,} questions answered")


@run_iq_command.command("convert")
@click.argument("bank", type=_BANK)
@click.option("--out", "path", type=OUTPUT_FILE, required=True, help="Output XML file.")
def run_convert_command(bank: Path, path: Path) -> None:
    """Convert BANK to the XML format."""
    from ncd.iq.bank import read_bank, write_xml

    questions = read_bank(bank)
    write_xml(questions, path)
    click.echo(f"{path}: {len(questions):,} questions", err=is_standard_output(path))
