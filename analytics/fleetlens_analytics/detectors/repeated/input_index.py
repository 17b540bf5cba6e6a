"""An index of runs' first inputs that finds near-duplicates. The cost of a lookup does not grow with it."""

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

from fleetlens_core.model.digest import SKETCH_WORDS, Digest, similarity

_DUPLICATE = 0.8  # the share of words in common, and the least ratio of lengths
_SAME_TEMPLATE = 0.4  # inputs with this share of words in common may come from one template
_DUPLICATE_OUTSIDE_TEMPLATE = 0.7  # the share in common of the words that are not in the template
_MIN_OWN_WORDS = 5  # fewer words can match by chance, among many inputs from one template
_MIN_WORDS = 3  # a shorter input, such as "Go on", does not identify a task
_MAX_NEIGHBOURS = 5
_MAX_CANDIDATES = 8
# A word that appears in this many inputs is a common word or part of a template. Its first inputs are enough
# to show that, and this limit keeps the cost of a lookup constant.
_MAX_INPUTS_PER_WORD = 24
# There are only 65,536 word hashes, so in a large index every hash reaches that limit. Pairs of adjacent
# hashes in a sketch stay rare, and a near-duplicate keeps most of its pairs.
_PAIRS_PER_INPUT = 6


@dataclass(eq=False, slots=True)
class Input:
    """One distinct first input."""

    digest: Digest
    runs: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each split, oldest first: the trace id and task id of the first run that had this input."""
    generic: bool = False
    """True if different tasks in one split have this input, so it does not identify a task."""

    @property
    def words(self) -> tuple[int, ...]:
        return struct.unpack(f">{len(self.digest.sketch) // 2}H", self.digest.sketch)

    @property
    def pairs(self) -> list[int]:
        return [low << 16 | high for low, high in pairwise(self.words)]

    @property
    def identifies_task(self) -> bool:
        return not self.generic and len(self.words) >= _MIN_WORDS


class InputIndex:
    def __init__(self) -> None:
        self._by_text: dict[int, Input] = {}
        self._by_word: dict[int, list[Input]] = {}
        self._by_pair: dict[int, Input] = {}

    def add(self, digest: Digest) -> Input:
        if digest.fingerprint not in self._by_text:
            added = self._by_text[digest.fingerprint] = Input(digest)
            for word in added.words:
                inputs = self._by_word.setdefault(word, [])
                if len(inputs) < _MAX_INPUTS_PER_WORD:
                    inputs.append(added)
            free = (pair for pair in added.pairs if pair not in self._by_pair)
            self._by_pair.update(dict.fromkeys(islice(free, _PAIRS_PER_INPUT), added))
        return self._by_text[digest.fingerprint]

    def remove(self, gone: Input) -> None:
        del self._by_text[gone.digest.fingerprint]
        for word in gone.words:
            if gone in self._by_word[word]:
                self._by_word[word].remove(gone)
        for pair in gone.pairs:
            if self._by_pair.get(pair) is gone:
                del self._by_pair[pair]

    def near_duplicates(self, text: Input) -> Iterator[Input]:
        """Yield the other inputs that are nearly the same, ignoring any template that they share."""
        near = self._nearest(text)
        for alike, other in near:
            shorter, longer = sorted((text.digest.chars, other.digest.chars))
            if alike >= _DUPLICATE and shorter >= _DUPLICATE * longer and other.identifies_task:
                neighbours = [
                    each for closeness, each in near if each is not other and closeness >= _SAME_TEMPLATE
                ]
                if _same_beyond_template(text, other, neighbours[:_MAX_NEIGHBOURS]):
                    yield other

    def _nearest(self, text: Input) -> list[tuple[float, Input]]:
        rare: Counter[Input] = Counter()
        common: Counter[Input] = Counter()
        for word in text.words:
            inputs = self._by_word[word]
            (rare if len(inputs) < _MAX_INPUTS_PER_WORD else common).update(inputs)
        paired = Counter(filter(None, map(self._by_pair.get, text.pairs)))
        counts = (paired, rare, common)
        candidates = {other: None for votes in counts for other, _ in votes.most_common(_MAX_CANDIDATES)}
        scored = [(similarity(text.digest, other.digest), other) for other in candidates if other is not text]
        return sorted(scored, key=lambda pair: -pair[0])


def _same_beyond_template(text: Input, other: Input, neighbours: list[Input]) -> bool:
    """The template is taken to be the words that the next most similar inputs also have."""
    # A full sketch has no hashes above its last one, so only hashes below that can be compared.
    full = [each.words[-1] for each in (text, other, *neighbours) if len(each.words) == SKETCH_WORDS]
    limit = min(full, default=0xFFFF)
    word_counts = Counter(word for neighbour in neighbours for word in neighbour.words)
    least = min(2, len(neighbours)) or 1
    ours, theirs = (
        {w for w in each.words if w <= limit and word_counts[w] < least} for each in (text, other)
    )
    shared = len(ours & theirs)
    return shared >= _MIN_OWN_WORDS and shared >= _DUPLICATE_OUTSIDE_TEMPLATE * len(ours | theirs)
