"""Word embeddings as unit vectors, and the IQ10k paper's scores over them. An unknown word is the zero vector."""

from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ncd.iq.question import MissingResourceError
from ncd.iq.verbal.parser import ChoiceWords
from ncd.iq.verbal.vector_file import VectorFile
from ncd.iq.verbal.wordnet import WordNet

Vectors = NDArray[np.float32]
Embedder = Callable[[Sequence[str]], Vectors]  # N texts -> [N, D]

DEFAULT_SENTENCE_MODEL = "sentence-transformers/all-mpnet-base-v2"


def normalize_vectors(vectors: Vectors) -> Vectors:
    """Return `vectors`, `[..., D]`, scaled to unit length. A zero vector stays zero."""
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12), np.float32)


def _embed_phrase(vector_file: VectorFile, text: str) -> Vectors:
    """Return the vector of `text`, or the sum of its words' unit vectors if the file lacks the phrase."""
    for form in (text, text.capitalize(), text.title()):
        for prefix in ("", "/c/en/"):  # the second is Numberbatch's
            if (vector := vector_file.find_vector(prefix + form.replace(" ", "_"))) is not None:
                return vector
    words = text.replace("-", " ").split()
    vectors = [normalize_vectors(_embed_phrase(vector_file, word)) for word in words] if len(words) > 1 else []
    return np.asarray(sum(vectors, np.zeros(vector_file.dimension, np.float32)))


def load_word_vectors(path: Path) -> Embedder:
    """Return an embedder for the Word2Vec, GloVe or Numberbatch file at `path`, which may be compressed."""
    vector_file = VectorFile(path)
    return lambda texts: normalize_vectors(np.stack([_embed_phrase(vector_file, text) for text in texts]))


def load_sentence_model(name: str) -> Embedder:
    """Return a caching embedder for the sentence-transformers model or directory `name`."""
    from sentence_transformers import SentenceTransformer

    try:
        model = SentenceTransformer(name)
    except (OSError, ValueError) as error:
        hint = "Connect to the internet, or pass a local model directory."
        raise MissingResourceError(f"Cannot load --model {name} ({type(error).__name__}). {hint}") from None
    cache: dict[str, Vectors] = {}

    def embed_texts(texts: Sequence[str]) -> Vectors:
        if new_texts := sorted(set(texts) - cache.keys()):
            # `encode` sorts by length, so small batches need less padding.
            vectors = model.encode(new_texts, batch_size=8, show_progress_bar=False)
            cache.update(zip(new_texts, normalize_vectors(vectors), strict=True))
        return np.stack([cache[text] for text in texts])

    return embed_texts


def embed_retrofitted(embed: Embedder, wordnet: WordNet, words: Sequence[str]) -> Vectors:
    """Return `embed(words)` with one retrofitting step: each moves halfway to the mean of its `wordnet` neighbors."""
    vectors = embed(words)
    for vector, word in zip(vectors, words, strict=True):
        if neighbors := sorted(wordnet.find_neighbors(word)):
            neighbor_vectors = embed(neighbors)
            vector += neighbor_vectors.sum(axis=0) / max(int(np.count_nonzero(neighbor_vectors.any(axis=1))), 1)
    return normalize_vectors(vectors)


def score_analogy(vectors: Vectors) -> float:
    """Return the paper's formula 1 for the analogy a : b :: c : d, given as `vectors`, `[4, D]`."""
    a, b, c, d = vectors
    return float(a @ c + b @ d + 0.2 * (d - c) @ (b - a) + 0.6 * (d - b) @ (c - a))


def find_outlier(vectors: Vectors) -> int:
    """Return the index in the least similar pair of `vectors` that recurs first as pair similarity increases."""
    first_pair, *other_pairs = sorted(combinations(range(len(vectors)), 2), key=lambda p: vectors[p[0]] @ vectors[p[1]])
    return next(index for pair in other_pairs for index in first_pair if index in pair)


def score_choices(embed: Embedder, kind: str, choices: ChoiceWords) -> Sequence[float]:
    """Return the paper's score for each of `choices` in a question of `kind`, with vectors from `embed`."""
    if kind == "classification":
        vectors = embed([word for (word,) in choices])
        outlier_index = find_outlier(vectors) if vectors.any() else None
        return [float(index == outlier_index) for index in range(len(choices))]
    return [score_analogy(v) if kind == "analogy" else float(v[0] @ v[1]) for v in map(embed, choices)]


def _compute_geometric_mean(x: float, y: float) -> float:
    return (x * y) ** 0.5 if min(x, y) > 0 else 0.0


def score_dual_space(embed_domain: Embedder, embed_function: Embedder, choices: ChoiceWords) -> Sequence[float]:
    """Return Turney's score for each analogy in `choices`, in the spaces `embed_domain` and `embed_function`."""
    scores = []
    for words in choices:
        domain, function = ((vectors @ vectors.T).tolist() for vectors in (embed_domain(words), embed_function(words)))
        within_pairs = _compute_geometric_mean(domain[0][1], domain[2][3])
        across_pairs = _compute_geometric_mean(domain[0][3], domain[2][1])
        scores.append(_compute_geometric_mean(function[0][2], function[1][3]) if within_pairs >= across_pairs else 0.0)
    return scores
