"""The `lexicon` solver: WordNet links, embeddings of WordNet definitions, a language model and spelling features.

The weights are few and rounded, because there are few questions to tune them on.
"""

import math
import re
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from ncd.iq.question import MissingResourceError
from ncd.iq.verbal.embeddings import Embedder, Vectors, normalize_vectors
from ncd.iq.verbal.parser import ChoiceWords
from ncd.iq.verbal.wordnet import WordNet

OptionScorer = Callable[[str, Sequence[str]], list[float]]  # (question, options) -> log-probability of each option

DEFAULT_LANGUAGE_MODEL = "google/flan-t5-large"

# In analogy and antonym scores, a WordNet link has weight 1.
_LOG_PROBABILITY_WEIGHT = 0.25
_COSINE_WEIGHT = 5.0
# Antonyms have the same topic, and so some similarity. More than this is as likely to indicate a synonym.
_MAX_ANTONYM_SIMILARITY = 0.4

_SIMILARITY_LINKS = {"=", "&", "&&", "@", "~", "$", "++", "^^", "&^", "^&", "+~", "~+", "+@", "@+"}
_NEAR_SYNONYM_LINKS = {"&", "@", "&&", "defined by", "^", "$"}


def load_language_model(name: str) -> OptionScorer:
    """Return an option scorer for the Flan-T5 model or directory `name`."""
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, logging

    logging.set_verbosity_error()  # Flan-T5's configuration triggers a warning that users cannot act on
    hint = "Pass a Flan-T5 model name, which needs an internet connection, or a local Flan-T5 directory."
    try:
        model = AutoModelForSeq2SeqLM.from_pretrained(name)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise MissingResourceError(f"Cannot load --language-model {name} ({type(error).__name__}). {hint}") from None
    if model.config.model_type != "t5":
        raise MissingResourceError(f"--language-model {name} has model type {model.config.model_type}, not t5. {hint}")

    @torch.inference_mode()
    def score_options(question: str, options: Sequence[str]) -> list[float]:
        prompt = tokenizer("\n- ".join([f"{question}\nOPTIONS:", *options]), return_tensors="pt")
        labels = tokenizer(list(options), padding=True, return_tensors="pt")
        # The prompt is encoded once and broadcast over the options. The logits are [options, tokens, vocabulary].
        logits = model(prompt.input_ids, labels=labels.input_ids, use_cache=False).logits
        log_probabilities = logits.log_softmax(dim=-1).gather(-1, labels.input_ids[..., None])[..., 0]
        return (log_probabilities * labels.attention_mask).sum(dim=1).tolist()

    return score_options


def _find_anagram_relations(first: str, second: str) -> set[str]:
    if first == second or sorted(first) != sorted(second):
        return set()
    return {"anagram", "reversed"} if first == second[::-1] else {"anagram"}


def _get_spelling_features(word: str, wordnet: WordNet, word_count: int) -> set[str]:
    features = {f"letters {sorted(word)}": True, "palindrome": word == word[::-1]}
    if word_count > 4 and len(word) > 3:  # three words have one of these features in common by chance too often
        inner_trigrams = {word[i : i + 3] for i in range(1, len(word) - 3)}
        features |= {f"contains {trigram}": trigram in wordnet for trigram in inner_trigrams}
        features["reverse is a word"] = bool(wordnet.find_synset_ids(word[::-1]))
        features["suffix is a word"] = word[1:] in wordnet
        features["letters are sorted"] = list(word) == sorted(word)
    return {feature for feature, is_present in features.items() if is_present}


def find_spelling_outlier(words: Sequence[str], wordnet: WordNet) -> int | None:
    """Return the index of the only one of `words` that lacks a spelling feature of all the others, or None."""
    features = [_get_spelling_features(word, wordnet, len(words)) for word in words]
    outliers = [i for i in range(len(words)) if set.intersection(*features[:i], *features[i + 1 :]) - features[i]]
    return outliers[0] if len(outliers) == 1 else None


class LexiconScorer:
    """Scores verbal choices with the sentence model `embed`, `wordnet` and the language model `score_options`."""

    def __init__(self, embed: Embedder, wordnet: WordNet, score_options: OptionScorer) -> None:
        self._embed, self._wordnet, self._score_options = embed, wordnet, score_options

    def _get_definitions(self, word: str) -> list[str]:
        synset_ids = self._wordnet.find_synset_ids(word, limit=3)[:5]
        return [f"{word}: {self._wordnet.get_synset(synset_id).gloss}" for synset_id in synset_ids]

    def _embed_senses(self, word: str) -> Vectors:
        """Return a vector for `word` and for each of its definitions, each mixed with the word's vector."""
        vectors = self._embed([word, *self._get_definitions(word)])
        return normalize_vectors(vectors + 0.5 * vectors[0])

    def _embed_word(self, word: str) -> Vectors:
        return normalize_vectors(self._embed_senses(word).mean(axis=0))

    def _find_links(self, first: str, second: str) -> set[str]:
        is_defined = any(re.search(rf"\b{re.escape(second)}", d[len(first) :]) for d in self._get_definitions(first))
        return self._wordnet.find_relations(first, second) | ({"defined by"} if is_defined else set())

    def _find_bidirectional_links(self, first: str, second: str) -> set[str]:
        return self._find_links(first, second) | {f"back {link}" for link in self._find_links(second, first)}

    def _compute_similarity(self, first: str, second: str) -> float:
        max_sense_similarity = (self._embed_senses(first) @ self._embed_senses(second).T).max()
        return float(max_sense_similarity + self._embed_word(first) @ self._embed_word(second)) / 2

    def _score_synonym(self, first: str, second: str) -> float:
        links = self._find_links(first, second) | self._find_links(second, first)
        has_antonym_link = any("!" in link for link in links)
        bonus = 0.3 if "=" in links else -0.3 if has_antonym_link else 0.15 * bool(links & _NEAR_SYNONYM_LINKS)
        return self._compute_similarity(first, second) + bonus

    def _score_antonym(self, first: str, second: str, max_similarity: float) -> float:
        """Return how opposite `first` and `second` are, or -inf if WordNet links them as similar in meaning."""
        links = self._wordnet.find_relations(first, second) | self._wordnet.find_relations(second, first)
        are_antonyms = self._wordnet.are_antonyms(first, second)
        if links & _SIMILARITY_LINKS and not are_antonyms:
            return -math.inf
        link_score = are_antonyms or any(link.count("!") == 1 for link in links)
        return link_score + _COSINE_WEIGHT * min(self._compute_similarity(first, second), max_similarity)

    def _score_analogy(self, a: str, b: str, c: str, d: str) -> float:
        vectors = self._embed([a, b, c, d])
        left_links, right_links = self._find_bidirectional_links(a, b), self._find_bidirectional_links(c, d)
        link_score = bool(left_links) + bool(right_links) + bool(left_links & right_links)
        anagram_score = 3 * len(_find_anagram_relations(a, b) & _find_anagram_relations(c, d))  # rarely a coincidence
        similarity = min(vectors[0] @ vectors[1], vectors[2] @ vectors[3])  # of c and d, capped by that of a and b
        return float(link_score + anagram_score + _COSINE_WEIGHT * similarity - (d in (a, b, c)))

    def _score_outlier(self, word: str, others: list[str]) -> float:
        """Return the lowest similarity of `others` to their centroid, minus the mean affinity of `word` to them."""
        centroid = normalize_vectors(np.mean([self._embed_word(other) for other in others], axis=0))
        for _ in range(2):  # each word is represented by its sense that is nearest to the centroid
            nearest = np.stack([senses[(senses @ centroid).argmax()] for senses in map(self._embed_senses, others)])
            centroid = normalize_vectors(nearest.mean(axis=0))
        affinities = [
            self._compute_similarity(word, other) + 0.1 * bool(self._find_bidirectional_links(word, other))
            for other in others
        ]
        return float((nearest @ centroid).min() - np.mean(affinities))

    def _add_model_scores(self, scores: list[float], prompt: str, options: Sequence[str]) -> list[float]:
        pairs = zip(scores, self._score_options(prompt, options), strict=True)
        return [score + _LOG_PROBABILITY_WEIGHT * log_probability for score, log_probability in pairs]

    def _score_analogies(self, choices: ChoiceWords) -> list[float]:
        self._embed([word for words in choices for word in words])  # fills the cache in one call, which is faster
        is_blank = [len(set(column)) > 1 for column in zip(*choices, strict=True)]  # where the choices differ
        a, b, c, d = ("what" if blank else word for word, blank in zip(choices[0], is_blank, strict=True))
        options = [", ".join(compress(words, is_blank)) for words in choices]
        scores = [self._score_analogy(*words) for words in choices]
        return self._add_model_scores(scores, f"Complete the analogy: {a} is to {b} as {c} is to {d}?", options)

    def _score_antonyms(self, choices: ChoiceWords) -> list[float]:
        query_words, options = zip(*choices, strict=True)
        if len(set(query_words)) > 1:  # all pairs of a list would need one prompt per word
            return [self._score_antonym(first, second, max_similarity=1) for first, second in choices]
        scores = [self._score_antonym(first, second, _MAX_ANTONYM_SIMILARITY) for first, second in choices]
        return self._add_model_scores(scores, f'Which word means the opposite of "{query_words[0]}"?', options)

    def _score_outliers(self, words: list[str]) -> list[float]:
        outlier = find_spelling_outlier(words, self._wordnet)
        return [self._score_outlier(word, words[:i] + words[i + 1 :]) + (i == outlier) for i, word in enumerate(words)]

    def score_choices(self, kind: str, choices: ChoiceWords) -> Sequence[float]:
        """Return a score for each of `choices` in a question of `kind`. Higher is better."""
        if kind == "analogy":
            return self._score_analogies(choices)
        texts = [text for words in choices for word in words for text in (word, *self._get_definitions(word))]
        self._embed(texts)  # fills the cache in one call, which is faster
        if kind == "classification":
            return self._score_outliers([word for (word,) in choices])
        return self._score_antonyms(choices) if kind == "antonym" else [self._score_synonym(*pair) for pair in choices]
