"""An index of first inputs that finds near-duplicates, at a bounded cost for each."""

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

from fleetlens_core.model.digest import SKETCH_WORDS, Digest, similarity

_ALIKE = 0.8  # of the words, and of the length
_KIN = 0.4  # of the words; from here an input may share a template with another
_OWN_ALIKE = 0.7  # of the words that are not the template's
_FEWEST_OWN_WORDS = 5  # fewer agree by chance, among many inputs of one template
_FEWEST_WORDS = 3  # "Go on" is no task
_WITNESSES = 5
_CANDIDATES = 8
# A word that this many inputs have is a template's or a common one. Its first holders are enough to
# show that, and the cap is what keeps a look-up from growing with the index.
_MOST_HOLDERS = 24
# There are only 65,536 hashes of words, so in a large index all of them fill up. Pairs of neighbours in
# a sketch do not, and a near-duplicate keeps most of them.
_PAIRS = 6


@dataclass(eq=False, slots=True)
class Input:
    digest: Digest
    runs: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By split, oldest first: the trace id and the task id of its first run there."""
    generic: bool = False
    """Different tasks of one split begin with it, so it is not what tells them apart."""

    @property
    def words(self) -> tuple[int, ...]:
        return struct.unpack(f">{len(self.digest.sketch) // 2}H", self.digest.sketch)

    @property
    def pairs(self) -> list[int]:
        return [low << 16 | high for low, high in pairwise(self.words)]

    @property
    def telling(self) -> bool:
        return not self.generic and len(self.words) >= _FEWEST_WORDS


class Inputs:
    def __init__(self) -> None:
        self._by_text: dict[int, Input] = {}
        self._holders: dict[int, list[Input]] = {}
        self._by_pair: dict[int, Input] = {}

    def add(self, digest: Digest) -> Input:
        if digest.fingerprint not in self._by_text:
            added = self._by_text[digest.fingerprint] = Input(digest)
            for word in added.words:
                holders = self._holders.setdefault(word, [])
                if len(holders) < _MOST_HOLDERS:
                    holders.append(added)
            free = (pair for pair in added.pairs if pair not in self._by_pair)
            self._by_pair.update(dict.fromkeys(islice(free, _PAIRS), added))
        return self._by_text[digest.fingerprint]

    def remove(self, gone: Input) -> None:
        del self._by_text[gone.digest.fingerprint]
        for word in gone.words:
            if gone in self._holders[word]:
                self._holders[word].remove(gone)
        for pair in gone.pairs:
            if self._by_pair.get(pair) is gone:
                del self._by_pair[pair]

    def twins(self, one: Input) -> Iterator[Input]:
        """The other inputs that say nearly the same, once any template is set aside."""
        near = self._nearest(one)
        for alike, other in near:
            shorter, longer = sorted((one.digest.chars, other.digest.chars))
            if alike >= _ALIKE and shorter >= _ALIKE * longer and other.telling:
                witnesses = [each for kinship, each in near if each is not other and kinship >= _KIN]
                if _same_beyond_template(one, other, witnesses[:_WITNESSES]):
                    yield other

    def _nearest(self, one: Input) -> list[tuple[float, Input]]:
        rare: Counter[Input] = Counter()
        common: Counter[Input] = Counter()
        for word in one.words:
            holders = self._holders[word]
            (rare if len(holders) < _MOST_HOLDERS else common).update(holders)
        paired = Counter(filter(None, map(self._by_pair.get, one.pairs)))
        polls = (paired, rare, common)
        candidates = {other: None for votes in polls for other, _ in votes.most_common(_CANDIDATES)}
        scored = [(similarity(one.digest, other.digest), other) for other in candidates if other is not one]
        return sorted(scored, key=lambda pair: -pair[0])


def _same_beyond_template(one: Input, other: Input, witnesses: list[Input]) -> bool:
    """The template is what the next most similar inputs have too."""
    # A full sketch says nothing about words above its last, so only those below can be compared.
    full = [each.words[-1] for each in (one, other, *witnesses) if len(each.words) == SKETCH_WORDS]
    limit = min(full, default=0xFFFF)
    held = Counter(word for witness in witnesses for word in witness.words)
    least = min(2, len(witnesses)) or 1
    ours, theirs = ({w for w in each.words if w <= limit and held[w] < least} for each in (one, other))
    shared = len(ours & theirs)
    return shared >= _FEWEST_OWN_WORDS and shared >= _OWN_ALIKE * len(ours | theirs)
