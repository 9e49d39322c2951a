import gzip
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ncd.iq.parser import detect_kind
from ncd.iq.question import Question
from ncd.iq.verbal import embeddings
from ncd.iq.verbal.lexicon import LexiconScorer, find_spelling_outlier, load_language_model
from ncd.iq.verbal.parser import parse_choices
from ncd.iq.verbal.wordnet import WordNet
from tests.commands import run_cli, run_cli_expecting_error

WORDNET_DIRECTORY = Path("/usr/share/wordnet")
requires_wordnet = pytest.mark.skipif(not WORDNET_DIRECTORY.exists(), reason="Debian's wordnet-base is not installed")

SMALL_MODELS = ["--model", "sentence-transformers/all-MiniLM-L6-v2", "--language-model", "google/flan-t5-small"]
VECTORS = {"man": [1, 0, 0], "king": [1, 0, 1], "woman": [0, 1, 0], "queen": [0, 1, 1], "ice_cream": [-1, 0, 0]}


@pytest.fixture(scope="module")
def wordnet():
    return WordNet(WORDNET_DIRECTORY)


def make_embedder(table):
    return lambda words: embeddings.normalize_vectors(
        np.array([table.get(word, [0, 0, 0]) for word in words], np.float32)
    )


@pytest.mark.parametrize(
    ("stem", "options", "kind", "expected_words"),
    [
        ("HAND is to glove as Foot is to \\_\\_\\_\n", ("Sock", "hat"), "analogy", ("hand", "glove", "foot", "sock")),
        ("hand is to glove as foot is to:\n\nwool sock, hat", (), "analogy", ("hand", "glove", "foot", "wool sock")),
        ("hand : glove :: foot : ?", ("sock", "hat"), "analogy", ("hand", "glove", "foot", "sock")),
        ("hand : glove", ("foot : sock", "a : b"), "analogy", ("hand", "glove", "foot", "sock")),
        (
            "Form an analogy.\n\nHAND (glove, ring.\n\nFOOT (sock, toe)",
            (),
            "analogy",
            ("hand", "glove", "foot", "sock"),
        ),
        ("", ("oak", "elm", "cod"), "classification", ("oak",)),
        ("Which is the odd one out?\n\na. oak b. elm c. cod", (), "classification", ("oak",)),
        ("Which word is closest in meaning to brisk?", ("quick", "dull"), "synonym", ("brisk", "quick")),
        ("Pick the word closest to the word in capitals.\n\nBRISK ", ("quick", "dull"), "synonym", ("brisk", "quick")),
        ("Which two words are closest in meaning?\n\nbrisk, quick, dull", (), "synonym", ("brisk", "quick")),
        ("brisk", ("quick", "dull", "wet"), "synonym", ("brisk", "quick")),
        ("Complete the analogy: hand:glove = foot:?", ("sock", "hat"), "analogy", ("hand", "glove", "foot", "sock")),
        ("1. hand is to ? as foot is to sock", ("glove", "hat"), "analogy", ("hand", "glove", "foot", "sock")),
        ("hand : glove :: ? : ?", ("foot : sock", "a : b"), "analogy", ("hand", "glove", "foot", "sock")),
        ("hand is to glove as foot is to what? sock or hat", (), "analogy", ("hand", "glove", "foot", "sock")),
        ("Which is closest to the word in capital letters? PAIR", ("couple", "ox"), "synonym", ("pair", "couple")),
        ("oak, elm, cod, ash", (), "classification", ("oak",)),
        ("odd one out oak, elm or cod", (), "classification", ("oak",)),
        ("Oak; elm; cod: which doesn\u2019t belong?", (), "classification", ("oak",)),
        ("Pick the word most OPPOSITE to the word in capitals.\nBRISK (slow, wet)", (), "antonym", ("brisk", "slow")),
        ("What's the opposite of brisk? slow, quick or wet", (), "antonym", ("brisk", "slow")),
        ("WHAT IS THE OPPOSITE OF BRISK?", ("slow", "wet"), "antonym", ("brisk", "slow")),
        ("Choose the antonym of the given word: brisk", ("slow", "wet"), "antonym", ("brisk", "slow")),
        ("Which two words are opposites?", ("brisk", "slow", "wet"), "antonym", ("brisk", "slow")),
        ("Which pair are antonyms?", ("brisk - slow", "wet, damp"), "antonym", ("brisk", "slow")),
        ("Find two opposite words, one in each group: (brisk, wet) (slow, red)", (), "antonym", ("brisk", "slow")),
    ],
)
def test_kind_and_words_are_parsed_from_stem(stem, options, kind, expected_words):
    assert detect_kind(stem, options) == kind
    assert parse_choices(Question("test", "1", kind, stem, options))[0].words == expected_words


@pytest.mark.parametrize("heading", ["ANALOGIES\n", "Verbal test:\n", "Part 2: Words\n\n", "Section 2: "])
@pytest.mark.parametrize(
    ("stem", "options"),
    [
        ("hand : glove :: foot : ?", ("sock", "hat")),
        ("hand is to glove as foot is to\nsock, hat", ()),
        ("part : whole", ("foot : body", "a : b")),
        ("opposite of brisk", ("slow", "wet")),
    ],
)
def test_heading_does_not_change_choices(heading, stem, options):
    actual, expected = (
        parse_choices(Question("test", "1", detect_kind(text, options), text, options))
        for text in (heading + stem, stem)
    )
    assert actual == expected


@pytest.mark.parametrize("stem", ["Who sits opposite to Ann?", "Which cars drive in opposite directions?"])
def test_spatial_opposite_is_not_detected_as_antonym(stem):
    assert detect_kind(stem, ("these", "those")) == "other"


@pytest.mark.parametrize(
    "stem",
    [
        "kitten is to cat as foal is to",
        "kitten is to cat as foal is to which animal?",
        "hand : glove",
        "opposite of up",
    ],
)
def test_question_without_options_is_rejected(stem):
    assert "2 distinct options, found 0; pass them with --options" in run_cli_expecting_error("iq", "solve", stem)


def test_analogy_score_matches_formula_1():
    a, b, c, d = np.array([[1, 0], [0.6, 0.8], [0.8, 0.6], [0, 1]])
    assert embeddings.score_analogy(np.stack([a, b, c, d])) == pytest.approx(0.8 + 0.8 + 0.2 * 0.64 + 0.6 * 0.24)


def test_outlier_is_word_that_recurs_in_least_similar_pairs():
    angles = np.radians([10, 0, 100, 30])
    assert embeddings.find_outlier(np.stack([np.cos(angles), np.sin(angles)], 1)) == 2


def test_dual_space_requires_domain_similarity_within_pairs():
    domain = make_embedder({"a": [1, 0, 0], "b": [1, 0.1, 0], "c": [0.1, 1, 0], "d": [0.2, 1, 0], "x": [1, 0, 0]})
    function = make_embedder({"a": [1, 0, 0], "c": [1, 1, 0], "b": [0, 0, 1], "d": [0, 0, 1], "x": [0, 0, 1]})
    assert embeddings.score_dual_space(domain, function, ["abcd", "abcx"]) == pytest.approx([0.5**0.25, 0])


@pytest.mark.parametrize("name", ["glove.6B.3d.txt", "numberbatch-19.08.txt.gz", "GoogleNews.bin.gz"])
def test_vectors_solver_loads_published_formats(tmp_path, name):
    prefix, header = "/c/en/" * ("numberbatch" in name), b"" if "glove" in name else b"5 3\n"
    rows = [
        f"{prefix}{word} ".encode() + (np.float32(v).tobytes() if ".bin" in name else " ".join(map(str, v)).encode())
        for word, v in VECTORS.items()
    ]
    (tmp_path / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(header + b"\n".join([*rows, b""])))
    assert embeddings.load_word_vectors(tmp_path / name)(["ice cream", "unknown"]).tolist() == [[-1, 0, 0], [0, 0, 0]]
    solve = partial(run_cli, "iq", "solve", "--solver", "vectors", "--vectors", tmp_path / name)
    assert solve("man is to king as woman is to", "--options", "ice cream", "queen").startswith("queen (option 2)")
    assert solve("zzz", "--options", "man", "king").startswith("No answer")


def test_invalid_vector_file_error_names_file(tmp_path):
    (tmp_path / "page.txt").write_text("<html> not found </html>\n")
    assert "page.txt" in run_cli_expecting_error(
        "iq", "solve", "big", "--options", "a, b", "--solver", "vectors", "--vectors", tmp_path / "page.txt"
    )


@requires_wordnet
def test_wordnet_finds_relations_and_retrofitting_increases_neighbor_similarity(wordnet):
    assert "=" in wordnet.find_relations("cars", "automobile") and "@" in wordnet.find_relations("oak", "tree")
    embed = make_embedder({"car": [1, 0, 0], "automobile": [0, 1, 0], "cloud": [0, 0, 1]})
    car, automobile, cloud = embeddings.embed_retrofitted(embed, wordnet, ["car", "automobile", "cloud"])
    assert car @ automobile > 0.9 and car @ cloud == 0


@requires_wordnet
def test_antonyms_are_found_through_related_senses(wordnet):
    assert wordnet.are_antonyms("hot", "cold") and wordnet.are_antonyms("scorching", "icy")
    assert not wordnet.are_antonyms("scorching", "hot")


@requires_wordnet
@pytest.mark.parametrize(
    ("words", "expected_index"),
    [
        ("listen silent tinsel little", 3),
        ("level radar river civic", 2),
        ("drawer lever table straw stressed", 2),
        ("scatter educate locating pencil vacation", 3),
        ("stone chair bread pencil flight", 3),
        ("oak elm ash cod yew", None),
    ],
)
def test_spelling_outlier_is_detected(wordnet, words, expected_index):
    assert find_spelling_outlier(words.split(), wordnet) == expected_index


@requires_wordnet
@pytest.mark.parametrize(
    ("kind", "stem_words", "options", "preferred", "expected"),
    [
        ("analogy", ("oak", "tree", "salmon"), ("cloud", "fish"), "cloud", "fish"),
        ("analogy", ("oak", "tree", "zzz"), ("cloud", "fish"), "fish", "fish"),
        ("analogy", ("stop", "pots", "123"), ("231", "321"), "231", "321"),
        ("antonym", ("hot",), ("scorching", "cold"), "scorching", "cold"),
        ("antonym", ("zzz",), ("scorching", "cold"), "cold", "cold"),
    ],
)
def test_wordnet_links_outweigh_small_language_model_preference(
    wordnet, kind, stem_words, options, preferred, expected
):
    scorer = LexiconScorer(make_embedder({}), wordnet, lambda _, texts: [-1.0 * (text != preferred) for text in texts])
    assert options[np.argmax(scorer.score_choices(kind, [(*stem_words, option) for option in options]))] == expected


@requires_wordnet
@pytest.mark.parametrize(
    ("word", "synonym", "antonym", "synonym_log_probability"),
    [
        ("concede", "admit", "refuse", 0),  # WordNet links these synonyms, so the language model is overruled
        ("fortitude", "courage", "timidity", 0),
        ("mitigate", "alleviate", "aggravate", 0),
        ("fortitude", "resilience", "timidity", -3),  # only the embeddings show that these are near in sense
    ],
)
def test_synonym_is_not_selected_as_antonym(wordnet, word, synonym, antonym, synonym_log_probability):
    vectors = {word: [1, 0, 0], synonym: [1, 0.1, 0], antonym: [0.4, 1, 0]}
    embed = make_embedder(vectors)
    scorer = LexiconScorer(
        lambda texts: embed([text.partition(":")[0] for text in texts]),
        wordnet,
        lambda *_: [synonym_log_probability, -1],
    )
    synonym_score, antonym_score = scorer.score_choices("antonym", [(word, synonym), (word, antonym)])
    assert synonym_score < antonym_score


def test_language_model_scores_options_of_different_lengths():
    score_options = load_language_model("google/flan-t5-small")
    for question, expected_index in (("Which is a colour?", 0), ("Which is a city?", 1)):
        scores = score_options(question, ["green", "New York City", "spoon"])
        assert np.argmax(scores) == expected_index and np.exp(scores).sum() <= 1


@requires_wordnet
def test_language_model_is_loaded_only_when_needed(tmp_path):
    models = [*SMALL_MODELS[:3], tmp_path]
    assert "--language-model" in run_cli_expecting_error(
        "iq", "solve", "opposite of hot", "--options", "cold, wet", *models
    )
    pair = run_cli("iq", "solve", "Which two words are opposites?", "--options", "hot, tall, red, cold", *models)
    assert pair.startswith("hot, cold (option 1 and 4)")


@requires_wordnet
def test_lexicon_solves_builtin_questions():
    results = json.loads(run_cli("iq", "evaluate", "--solver", "lexicon", *SMALL_MODELS, "--json"))["results"]
    correct_counts = {result["kind"]: result["correct"] for result in results}
    assert (
        list(correct_counts) == ["analogy", "classification", "synonym", "antonym"]
        and sum(correct_counts.values()) >= 9
    )
