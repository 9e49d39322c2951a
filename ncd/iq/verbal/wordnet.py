"""A reader for Princeton WordNet's database files, which parses synsets on demand by byte offset."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from ncd.iq.question import MissingResourceError

_PARTS_OF_SPEECH = {"n": "noun", "v": "verb", "a": "adj", "r": "adv"}
_SUFFIX_RULES = (("s", ""), ("es", ""), ("ies", "y"), ("ed", ""), ("ed", "e"), ("ing", ""), ("ing", "e"), ("ly", ""))

SynsetId = tuple[str, int]  # (part of speech, byte offset in its data file)


class Synset(NamedTuple):
    """One sense: its synonymous `words`, its `links` as (pointer symbol, target), and its `gloss`."""

    words: tuple[str, ...]
    links: tuple[tuple[str, SynsetId], ...]  # "@" is a hypernym, "~" a hyponym, "!" an antonym
    gloss: str


class WordNet:
    """The WordNet database in `directory`."""

    def __init__(self, directory: Path) -> None:
        if not (directory / "index.noun").is_file():
            hint = "Install Debian's wordnet-base, or pass its directory as --wordnet."
            raise MissingResourceError(f"WordNet was not found in {directory}. {hint}")
        self._data = {part: (directory / f"data.{name}").read_bytes() for part, name in _PARTS_OF_SPEECH.items()}
        self._indexes = {
            part: dict(line.split(" ", 1) for line in (directory / f"index.{name}").read_text().splitlines() if line)
            for part, name in _PARTS_OF_SPEECH.items()
        }
        self.get_synset = cache(self._parse_synset)

    def __contains__(self, word: str) -> bool:
        return any(word in index for index in self._indexes.values())

    def _parse_synset(self, synset_id: SynsetId) -> Synset:
        data, offset = self._data[synset_id[0]], synset_id[1]
        header, _, gloss = data[offset : data.index(b"\n", offset)].decode().partition("|")
        fields = header.split()
        words_end = 4 + 2 * int(fields[3], 16)
        words = tuple(word.partition("(")[0].replace("_", " ").lower() for word in fields[4:words_end:2])
        link_starts = range(words_end + 1, words_end + 1 + 4 * int(fields[words_end]), 4)
        links = tuple((fields[i], (fields[i + 2].replace("s", "a"), int(fields[i + 1]))) for i in link_starts)
        return Synset(words, links, gloss.partition('; "')[0].strip())

    def find_synset_ids(self, word: str, limit: int = 5) -> list[SynsetId]:
        """Return the `limit` most frequent senses per part of speech of `word`, or of its stem if it has none."""
        lemma = word.replace(" ", "_")
        for form in (lemma, *(lemma.removesuffix(old) + new for old, new in _SUFFIX_RULES if lemma.endswith(old))):
            if entries := [(part, index[form].split()) for part, index in self._indexes.items() if form in index]:
                return [(part, int(offset)) for part, fields in entries for offset in fields[-int(fields[1]) :][:limit]]
        return []

    def _follow_links(self, sources: list[SynsetId] | set[SynsetId], symbols: set[str]) -> set[SynsetId]:
        return {target for source in sources for symbol, target in self.get_synset(source).links if symbol in symbols}

    def find_neighbors(self, word: str) -> set[str]:
        """Return the synonyms, direct hypernyms and hyponyms, and similar adjectives of `word`."""
        synset_ids = self.find_synset_ids(word)
        synset_ids += self._follow_links(synset_ids, {"@", "@i", "~", "~i", "&"})
        return {neighbor for synset_id in synset_ids for neighbor in self.get_synset(synset_id).words} - {word}

    def _expand_senses(self, word: str) -> set[SynsetId]:
        """Return the senses of `word`, with similar and derivationally related senses."""
        synset_ids = self.find_synset_ids(word)
        return {*synset_ids, *self._follow_links(synset_ids, {"&", "+", "\\"})}

    def are_antonyms(self, first: str, second: str) -> bool:
        """Return whether `first` and `second` are antonyms. WordNet marks few pairs, so related senses count too."""
        return bool(self._follow_links(self._expand_senses(first), {"!"}) & self._expand_senses(second))

    def find_relations(self, first: str, second: str) -> set[str]:
        """Return the paths of at most two pointer symbols from word `first` to `second`. "=" is a shared sense."""
        targets, paths = set(self.find_synset_ids(second)), set()
        for source in self.find_synset_ids(first):
            if source in targets:
                paths.add("=")
            for symbol, middle in self.get_synset(source).links:
                if middle in targets:
                    paths.add(symbol)
                else:
                    links = self.get_synset(middle).links
                    paths |= {symbol + next_symbol for next_symbol, end in links if end in targets and end != source}
        return paths
