"""Who is making a request, and what they may do and see."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from fleetlens_core.settings.access import Scope, Where

_EVERY_SCOPE = frozenset(Scope)


@dataclass(frozen=True, slots=True)
class Caller:
    """A token, or a person who has signed in."""

    name: str
    """Recorded with the caller's actions. It is empty if Fleetlens needs no token."""
    scopes: frozenset[Scope]
    where: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The allowed values of each limited dimension. All must hold. If empty, the caller is unlimited."""
    is_named: bool = True
    """False if `name` only says where a token is kept, or is empty."""

    @classmethod
    def of(cls, name: str, scopes: Iterable[Scope], where: Where, *, is_named: bool = True) -> Self:
        """Make a caller from settings, in which `admin` stands for every scope."""
        given = frozenset(scopes)
        limits = {str(dimension): frozenset(values) for dimension, values in where.items()}
        return cls(name, _EVERY_SCOPE if Scope.ADMIN in given else given, limits, is_named)

    def joined(self, other: Self) -> Self:
        """Return a caller with the scopes of both, and held to the limits of both."""
        where = {**self.where, **other.where}
        for dimension in self.where.keys() & other.where.keys():
            where[dimension] = self.where[dimension] & other.where[dimension]
        named = self if self.is_named or not other.is_named else other
        return replace(named, scopes=self.scopes | other.scopes, where=where)


ANYONE = Caller("", _EVERY_SCOPE, is_named=False)
"""The caller of every request while no token is configured."""
NOBODY = Caller("", frozenset(), is_named=False)
"""The caller of a request that has no valid token."""
