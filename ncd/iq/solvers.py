"""The solvers by name, and the lazy loading of their resources."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from ncd.iq.parser import parse_question
from ncd.iq.question import NUMERIC_KINDS, VERBAL_KINDS, Answer, MissingResourceError, ParseError, Question
from ncd.iq.sequences import baselines, mdl
from ncd.iq.verbal import embeddings, lexicon
from ncd.iq.verbal.parser import Choice, ChoiceWords
from ncd.iq.verbal.wordnet import WordNet

_Scorer = Callable[[str, ChoiceWords], Sequence[float]]  # (kind, words of each choice) -> score of each choice

KINDS_BY_SOLVER = {
    "simplest": NUMERIC_KINDS,
    **dict.fromkeys(("oeis", "semi-analytic", "ann", "sympy"), ("sequence",)),
    "lexicon": VERBAL_KINDS,
    **dict.fromkeys(("sentence-model", "vectors", "retrofitted"), ("analogy", "classification", "synonym")),
    "dual-space": ("analogy",),
}
_CRITERION_BY_KIND = {
    "analogy": "fit of the relation",
    "classification": "distance from the others",
    "synonym": "closeness in meaning",
    "antonym": "opposition in meaning",
}


def make_missing_package_error(error: ModuleNotFoundError) -> MissingResourceError:
    """Return an error that says how to install the package that `error` names."""
    return MissingResourceError(f"{error.name} is not installed. Run `pip install '.[iq]'` in the project directory.")


def _require_path(path: Path | None, flag: str, hint: str) -> Path:
    if path is None:
        raise MissingResourceError(f"{flag} is required. {hint}")
    return path


def _select_choice(scorer: _Scorer, kind: str, choices: Sequence[Choice]) -> Answer | None:
    """Return the choice with the highest score, or None if all scores are equal, as when no word is known."""
    scores = list(scorer(kind, [choice.words for choice in choices]))
    if max(scores) == min(scores):
        return None
    ranked = sorted(zip(scores, choices, strict=True), key=lambda pair: -pair[0])
    ranking = ", ".join(f"{choice.answer.text} {score:.2f}" for score, choice in ranked[:6])
    return ranked[0][1].answer._replace(explanation=f"by {_CRITERION_BY_KIND[kind]}: {ranking}")


@dataclass
class SolverSuite:
    """Runs solvers by name. Each field is the command-line option of that name; its resource loads on first use."""

    wordnet: Path
    model: str | None = None
    language_model: str | None = None
    oeis: Path | None = None
    vectors: Path | None = None
    domain_space: Path | None = None
    function_space: Path | None = None

    @cached_property
    def _wordnet(self) -> WordNet:
        return WordNet(self.wordnet)

    @cached_property
    def _sentence_embedder(self) -> embeddings.Embedder:
        return embeddings.load_sentence_model(self.model or embeddings.DEFAULT_SENTENCE_MODEL)

    @cached_property
    def _option_scorer(self) -> lexicon.OptionScorer:
        return lexicon.load_language_model(self.language_model or lexicon.DEFAULT_LANGUAGE_MODEL)

    @cached_property
    def _word_embedder(self) -> embeddings.Embedder:
        hint = "Download a Word2Vec, GloVe or Numberbatch file, and pass its path."
        return embeddings.load_word_vectors(_require_path(self.vectors, "--vectors", hint))

    def get_default_solver(self, kind: str) -> str:
        """Return the name of the most accurate solver for `kind`, with a fallback if WordNet is missing."""
        if kind in NUMERIC_KINDS:
            return "simplest"
        if kind in KINDS_BY_SOLVER["sentence-model"]:
            try:
                _ = self._wordnet
            except MissingResourceError as error:
                click.echo(f"Using sentence-model, which is less accurate than lexicon. {error.message}", err=True)
                return "sentence-model"
        return "lexicon"

    def _build_scorer(self, name: str) -> _Scorer:
        if name == "lexicon":
            wordnet = self._wordnet
            # The lambda defers loading the large language model until a question needs it.
            scorer = lexicon.LexiconScorer(self._sentence_embedder, wordnet, lambda *args: self._option_scorer(*args))
            return scorer.score_choices
        if name == "dual-space":
            hint = "Pass vector files as --domain-space and --function-space; Turney's spaces are not public."
            domain_path = _require_path(self.domain_space, "--domain-space", hint)
            function_path = _require_path(self.function_space, "--function-space", hint)
            embed_domain, embed_function = map(embeddings.load_word_vectors, (domain_path, function_path))
            return lambda _, choices: embeddings.score_dual_space(embed_domain, embed_function, choices)
        embed = self._sentence_embedder if name == "sentence-model" else self._word_embedder
        if name == "retrofitted":
            embed = partial(embeddings.embed_retrofitted, embed, self._wordnet)
        return partial(embeddings.score_choices, embed)

    def _build_solver(self, name: str) -> Callable[[str, Any], Answer | None]:
        """Return a function from a kind and a parsed question to the answer of solver `name`."""
        if name == "simplest":
            return lambda kind, series: mdl.solve_misfit(series) if kind == "misfit" else mdl.solve_series(series)
        if name == "oeis":
            hint = "Download stripped.gz from oeis.org, and pass its path."
            table = baselines.read_oeis(_require_path(self.oeis, "--oeis", hint))
            return lambda _, series: baselines.solve_with_oeis(table, series)
        if name == "semi-analytic":
            return lambda _, series: baselines.solve_semi_analytic(series)
        if name == "sympy":
            return lambda _, series: baselines.solve_with_sympy(series)
        return partial(_select_choice, self._build_scorer(name))

    def solve_questions(self, name: str, questions: Sequence[Question]) -> list[Answer | None]:
        """Return the answers of solver `name` to `questions`: None for an abstention or an unsupported question."""
        parsed: dict[int, Any] = {}
        for index, question in enumerate(questions):
            if question.kind in KINDS_BY_SOLVER[name]:
                with suppress(ParseError):
                    parsed[index] = parse_question(question)
        answers: dict[int, Answer | None] = {}
        try:
            if name == "ann":
                answers = dict(zip(parsed, baselines.solve_with_networks(list(parsed.values())), strict=True))
            elif parsed:
                solve = self._build_solver(name)
                for index in tqdm(parsed, name, delay=2, disable=None):
                    answers[index] = solve(questions[index].kind, parsed[index])
        except ModuleNotFoundError as error:
            raise make_missing_package_error(error) from None
        return [answers.get(index) for index in range(len(questions))]
