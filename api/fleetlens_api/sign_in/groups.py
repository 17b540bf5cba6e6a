"""Turns a person's groups into scopes and limits.

A person acts as one group at a time. The limits of two groups are never merged: `agent: a` with
`tenant: x`, and `agent: b` with `tenant: y`, would then also show agent a's runs for tenant y.
"""

from collections.abc import Collection, Sequence

from fleetlens_core.caller import Caller
from fleetlens_core.settings.sign_on import GroupSettings, SignOnSettings


def mapped_groups(settings: SignOnSettings, names: Collection[str], chosen: str = "") -> list[GroupSettings]:
    """Return the groups that the settings list, in their order, except that the chosen one comes first."""
    groups = [group for group in settings.groups if group.name in names]
    return sorted(groups, key=lambda group: group.name != chosen)


def caller_as(name: str, group: GroupSettings, groups: Sequence[GroupSettings]) -> Caller:
    """Return a caller with one group's limits, and the scopes of every group that covers the same runs."""
    scopes = [scope for other in groups if _covers(other, group) for scope in other.scopes]
    return Caller.of(name, scopes, group.where)


def _covers(wider: GroupSettings, group: GroupSettings) -> bool:
    return all(
        dimension in group.where and set(group.where[dimension]) <= set(values)
        for dimension, values in wider.where.items()
    )
