"""A run and its prompts as the learner holds them, and the test that tells a change from a rare value."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import msgspec

from fleetlens_core.model.prompt import RunPrompts, Template

SHARED_SESSIONS = 4
"""Text enters a template only if this many sessions have it, so that it is not one user's data."""

_MAX_EARLY_TRIALS = 3

Edit = tuple[tuple[int, int, str], ...]
"""Ranges of a template's tokens, each with the text that replaces it."""


class Sample(msgspec.Struct, eq=False, gc=False):
    """One prompt of one run."""

    text: str
    session: Hashable
    clock: int
    """The agent's count of sessions when the run was seen."""
    trace_id: str
    tags: tuple[str, ...]
    """The user's own names for the release, such as `prompt_version`."""
    tenant: str
    template: Template | None = None
    """The template that the text fits."""
    nearest: Template | None = None
    """If it fits none: the template that it most resembles, if any."""
    place: Hashable = None
    edit: Edit | None = None
    """Where it differs from `nearest`, and how. `edit` is None if it includes a placeholder's value."""


class Learned(NamedTuple):
    """A template's text, and the samples that it was learned from."""

    text: str
    samples: list[Sample]


class HeldRun(msgspec.Struct, eq=False, gc=False):
    trace_id: str
    started_at: int
    answer: RunPrompts
    """The latest answer that was written for the run."""
    samples: list[Sample] = []
    decided_with: list[Template | None] = []
    """The samples' templates when the answer was worked out."""
    presumed: bool = False
    """True if the tracker had presumed the run's variant. It may then not have been sent a note."""

    @property
    def chars(self) -> int:
        return sum([len(sample.text) for sample in self.samples])


def one_per_session(samples: Iterable[Sample]) -> list[Sample]:
    """Return each session's first sample. A long session repeats its user's data, so it counts once."""
    first: dict[Hashable, Sample] = {}
    for sample in samples:
        first.setdefault(sample.session, sample)
    return list(first.values())


def evidence_of_change(group: Sequence[Sample], since: int, now: int) -> float:
    """Return the evidence, in nats, that a group of sessions is new, and not a rare but old kind.

    The group is in order. `since` and `now` count sessions. At a steady rate, the group would be spread at
    random between the two. The result is -log of the chance that all would then be as late as these are.
    The first one defines "late", so it is not counted.

    Someone may try a prompt long before it is rolled out. So up to three early sessions may be ignored, at
    the price of the number of ways to choose them.
    """
    best = 0.0
    for ignored in range(min(_MAX_EARLY_TRIALS, len(group) - 1) + 1):
        first, others = group[ignored].clock, len(group) - ignored - 1
        earlier, late = max(first - since, 0), max(now - first, others)
        # This is the logarithm of comb(earlier + late, others) / comb(late, others).
        rarity = _log_falling(earlier + late, others) - _log_falling(late, others)
        best = max(best, rarity - math.log(math.comb(len(group), ignored)) - (ignored > 0))
    return best


def _log_falling(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(total - chosen + 1)


def only_new_tenants(group: Iterable[Sample], earlier: Iterable[Sample]) -> bool:
    """Return True if the group's tenants never had the earlier prompt. The difference is then their data."""
    tenants, known = {each.tenant for each in group}, {each.tenant for each in earlier}
    return bool(known) and "" not in tenants | known and tenants.isdisjoint(known)
