"""Whose data a row holds, which decides whether a limited caller may see it.

A row's `owners` lists, for each dimension that a caller can be limited by, every value that its data names.
The row is *inside* a caller's limits if all of those values are allowed. A dimension that is missing is not
known, so the row is outside every limit on it. A row that is partly inside is *shared*.

`span_owners.py` has the rule that gives spans and runs their owners.
"""

from collections.abc import Collection, Mapping

from fleetlens_core.model.redacted import hash_suffix

Owners = dict[str, list[str]]
Limits = Mapping[str, Collection[str]]
"""The allowed values of each limited dimension. If it is empty, everything is inside."""

OWNER_DIMENSIONS = ("agent", "service", "environment", "tenant")
MAX_OWNERS = 200
"""A dimension with more values than this counts as not known."""
NOT_YET = "not_yet"
"""In the owners of an open run and its findings, the key of the dimensions that a later span may name."""

_SUFFIX_LENGTH = len(hash_suffix(""))


def owners_from(values: Mapping[str, Collection[str]]) -> Owners:
    return {name: sorted(each) for name, each in values.items() if 0 < len(each) <= MAX_OWNERS}


def together(first: Owners, second: Owners) -> Owners:
    """Return the owners of a row that is made from two others."""
    if first == second:
        return first
    return owners_from({name: {*values, *second[name]} for name, values in first.items() if second.get(name)})


def is_inside(owners: Limits, limits: Limits) -> bool:
    return all(
        owners.get(name) and all(_is_allowed(value, allowed) for value in owners[name])
        for name, allowed in limits.items()
    )


def _is_allowed(stored: str, allowed: Collection[str]) -> bool:
    """A value that redaction has changed ends in a hash of the original."""
    suffix = stored[-_SUFFIX_LENGTH:]
    return stored in allowed or (suffix.startswith("#") and suffix in map(hash_suffix, allowed))
