"""Learns the first template of a role, from prompts that resemble no template."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from fleetlens_analytics.variants.samples import SHARED_SESSIONS, Learned, Sample, only_new_tenants
from fleetlens_analytics.variants.templates import Phrase, chars_of, learn, phrases, wording_length

FIRST_SESSIONS = 8
"""Text is constant once this many sessions share it."""
ALTERNATIVE_CHARS = 20
"""Two wordings of at least this length are versions of a prompt. Shorter ones fill a placeholder."""

_MAX_SESSIONS = 3 * FIRST_SESSIONS
_MAX_SAMPLES_PER_SESSION = 6
_MIN_SESSIONS_OF_VERSION = 6
_COMMON_SHARE = 0.75
_MIN_SHARED_CHARS = 22


def first_templates(unknown: Sequence[Sample]) -> list[Learned]:
    """Return one or two versions of one role's prompt, or none if more sessions are needed."""
    by_tags: dict[Hashable, dict[Hashable, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    everything: dict[Hashable, list[Sample]] = defaultdict(list)
    for sample in unknown:
        by_tags[sample.tags][sample.session].append(sample)
        everything[sample.session].append(sample)
    # Two tagged releases may have two prompts, so do not mix them unless there are very many tags.
    sessions = max(by_tags.values(), key=len, default=everything)
    if len(everything) >= _MAX_SESSIONS and len(sessions) < FIRST_SESSIONS:
        sessions = everything
    may_wait = len(sessions) < _MAX_SESSIONS
    if len(sessions) < FIRST_SESSIONS or (may_wait and len(sessions) % SHARED_SESSIONS):
        return []  # an attempt is costly, so make one only for every few sessions
    candidates = [each[:_MAX_SAMPLES_PER_SESSION] for each in list(sessions.values())[-_MAX_SESSIONS:]]
    chosen = _most_typical(candidates)
    alike = _largest_alike(_shared_chars(chosen, len))
    if len(alike) >= (FIRST_SESSIONS if may_wait else SHARED_SESSIONS):
        versions = _versions({sample: chosen[sample] for sample in alike})
        if may_wait and len(versions[-1]) < _MIN_SESSIONS_OF_VERSION:
            return []
        return [_learned(each) for each in versions if len(each) >= SHARED_SESSIONS]
    # If hardly anything is shared, another model may write these prompts. Nearly all is then one placeholder.
    all_differ = len({sample.text for sample in chosen}) == len(chosen)
    return [_learned(frozenset(chosen))] if all_differ and not may_wait else []


def _most_typical(sessions: list[list[Sample]]) -> dict[Sample, set[Phrase]]:
    """Choose the prompt of each session that has the most text in common with the other sessions."""
    found = {sample: phrases(sample.text) for samples in sessions for sample in samples}
    counts = Counter(phrase for samples in sessions for phrase in set().union(*(found[s] for s in samples)))
    common = {phrase for phrase, count in counts.items() if count >= _COMMON_SHARE * len(sessions)}
    chosen = (max(samples, key=lambda sample: chars_of(found[sample] & common)) for samples in sessions)
    return {sample: found[sample] for sample in chosen}


def _shared_chars(
    found: dict[Sample, set[Phrase]], length: Callable[[str], int]
) -> Counter[frozenset[Sample]]:
    """Return, for each set of samples, how much text they all have and no other sample has."""
    holders: dict[Phrase, list[Sample]] = defaultdict(list)
    for sample, own in found.items():
        for phrase in own:
            holders[phrase].append(sample)
    shared: Counter[frozenset[Sample]] = Counter()
    for phrase, samples in holders.items():
        shared[frozenset(samples)] += length(phrase[1])
    return shared


def _largest_alike(shared: Counter[frozenset[Sample]]) -> frozenset[Sample]:
    """Return the largest set of samples that share a few words, or much of a very short text."""
    groups = [
        group
        for group, chars in shared.items()
        if chars >= min(_MIN_SHARED_CHARS, max(len(each.text) for each in group) / 3)
    ]
    return max(groups, key=_by_size, default=frozenset())


def _versions(found: dict[Sample, set[Phrase]]) -> list[frozenset[Sample]]:
    """Split the samples in two if each half has its own wording of something. The larger half is first."""
    shared, everything = _shared_chars(found, wording_length), frozenset(found)
    splits = [each for each in shared if min(shared[each], shared[everything - each]) >= ALTERNATIVE_CHARS]
    if not splits:
        return [everything]
    half = min(splits, key=_by_size)
    return [everything] if only_new_tenants(half, everything - half) else [everything - half, half]


def _by_size(group: frozenset[Sample]) -> tuple[int, list[str]]:
    """A sort key in which ties do not depend on the order of a set, so that ids are repeatable."""
    return len(group), sorted(each.trace_id for each in group)


def _learned(group: frozenset[Sample]) -> Learned:
    samples = sorted(group, key=lambda each: (each.clock, each.trace_id))
    return Learned(learn([each.text for each in samples]), samples)
