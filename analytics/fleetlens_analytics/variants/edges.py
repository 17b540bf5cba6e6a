"""Finds constant text that was added right beside a placeholder.

Such a prompt still fits the old template, because the placeholder takes the new text in. The sign is that
many sessions suddenly share the start or the end of the placeholder's value, and the value has grown by that
much. A popular new name or passage is shared too, but it replaces other text, and so the value does not grow.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean, pvariance

import msgspec

from fleetlens_analytics.variants.samples import Learned, Sample, evidence_of_change, only_new_tenants
from fleetlens_analytics.variants.templates import placeholder_values, shared_length, tokens
from fleetlens_core.model.prompt import PLACEHOLDER, SENTENCE_BREAK

_WINDOW_SESSIONS = 500
_MAX_PLACEHOLDERS = 20
_EDGE_CHARS = 100
_EDGE_TOKENS = (1, 4)
_MIN_SESSIONS, _MAX_SESSIONS = 6, 60
_MIN_EVIDENCE = 12.0  # nats. It is high because every edge of every value is tested.
_MIN_EVIDENCE_OF_GROWTH = 3.0
# A sentence or two is lost in the changing length of passages, but is too short to be a passage itself.
_SMALL_ADDITION_SENTENCES = 2
_SMALL_ADDITION_SHARE = 0.15


class _Edge(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    placeholder: int
    at_start: bool
    text: str


class _Entry(msgspec.Struct, gc=False):
    sample: Sample
    lengths: list[int]
    edges: list[_Edge]


class Edges:
    """The latest sessions that fitted one template, and how each placeholder's values began and ended."""

    def __init__(self, template: str) -> None:
        self._template = template
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._by_edge: dict[_Edge, list[Sample]] = defaultdict(list)

    @property
    def samples(self) -> list[Sample]:
        return [entry.sample for entry in self._entries.values()]

    def add(self, sample: Sample, values: list[str]) -> None:
        """Record a session's first prompt."""
        if sample.session in self._entries:
            return
        entry = _Entry(sample, list(map(len, values)), list(dict.fromkeys(_edges(values))) if values else [])
        self._entries[sample.session] = entry
        for edge in entry.edges:
            self._by_edge[edge].append(sample)
        if len(self._entries) > _WINDOW_SESSIONS:
            self.remove(next(iter(self._entries.values())).sample)

    def remove(self, sample: Sample) -> None:
        if (entry := self._entries.get(sample.session)) and entry.sample is sample:
            del self._entries[sample.session]
            for edge in entry.edges:
                group = self._by_edge[edge]
                group.remove(sample)
                if not group:
                    del self._by_edge[edge]

    def addition(self, latest: Sample) -> Learned | None:
        """Return the template with the added text, if the latest sample completes the evidence for one."""
        entry = self._entries.get(latest.session)
        if not (entry and entry.edges and entry.sample is latest):
            return None
        since = next(iter(self._entries.values())).sample.clock
        for edge in entry.edges:
            group = self._by_edge[edge]
            if not _MIN_SESSIONS <= len(group) <= _MAX_SESSIONS:
                continue
            if evidence_of_change(group, since, latest.clock) >= _MIN_EVIDENCE and (
                added := self._added_text(edge, list(group))
            ):
                pieces = self._template.split(PLACEHOLDER)
                if edge.at_start:
                    pieces[edge.placeholder] += added
                else:
                    pieces[edge.placeholder + 1] = added + pieces[edge.placeholder + 1]
                return Learned(PLACEHOLDER.join(pieces), list(group))
        return None

    def _added_text(self, edge: _Edge, group: list[Sample]) -> str:
        earlier = [entry for entry in self._entries.values() if entry.sample.clock < group[0].clock]
        values = [
            (placeholder_values(self._template, sample.text) or [])[edge.placeholder] for sample in group
        ]
        if len(set(values)) < 2 or not earlier or only_new_tenants(group, (each.sample for each in earlier)):
            return ""
        added = _shared_edge(values, edge.at_start)
        lengths = [entry.lengths[edge.placeholder] for entry in earlier]
        usual, size = fmean(lengths), len(added)
        # The log likelihood ratio of "longer by `size`" against "as long as before", for normal lengths.
        growth = len(values) * size * (fmean(map(len, values)) - usual - size / 2) / (pvariance(lengths) + 1)
        sentences = sum(len(each) > 1 for each in SENTENCE_BREAK.split(added))
        is_small = 0 < sentences <= _SMALL_ADDITION_SENTENCES and size <= _SMALL_ADDITION_SHARE * usual
        is_sentence = bool(SENTENCE_BREAK.search(added))
        return added if growth >= _MIN_EVIDENCE_OF_GROWTH or (is_small and is_sentence) else ""


def _edges(values: Sequence[str]) -> Iterator[_Edge]:
    for placeholder, value in enumerate(values[:_MAX_PLACEHOLDERS]):
        head, tail = tokens(value[:_EDGE_CHARS]), tokens(value[-_EDGE_CHARS:])
        for count in _EDGE_TOKENS if value else ():
            yield _Edge(placeholder, True, "".join(head[:count]))
            yield _Edge(placeholder, False, "".join(tail[-count:]))


def _shared_edge(values: Sequence[str], at_start: bool) -> str:
    """Return the tokens that all values begin or end with. Of several sentences, keep the whole ones."""
    step = 1 if at_start else -1
    inwards = [tokens(value)[::step] for value in values]
    shared = "".join(inwards[0][: shared_length(inwards)][::step])
    if breaks := [each for each in SENTENCE_BREAK.finditer(shared) if 1 < each.end() < len(shared) - 1]:
        shared = shared[: breaks[-1].end()] if at_start else shared[breaks[0].start() :]
    elif at_start and all(value[len(shared) :].startswith(" ") for value in values):
        shared += " "
    return shared
