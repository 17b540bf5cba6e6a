"""Bearer tokens and their scopes, checked the same way on every port."""

import hashlib
import ipaddress
from urllib.parse import urlsplit

from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope

_EVERY_SCOPE = frozenset(Scope)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _digest(token: str) -> bytes:
    # Tokens are compared by digest, so that the time of a look-up says nothing about them.
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


class Access:
    """Reads the tokens once, at start-up."""

    def __init__(self, settings: Settings) -> None:
        self._scopes: dict[bytes, frozenset[Scope]] = {}
        for token in settings.access.tokens:
            scopes = _EVERY_SCOPE if Scope.ADMIN in token.scopes else frozenset(token.scopes)
            digest = _digest(token.read())
            self._scopes[digest] = self._scopes.get(digest, frozenset()) | scopes
        self._any_host = self.needs_token or not is_loopback(settings.host)
        self._hosts = {host.lower() for host in settings.access.allowed_hosts}
        if settings.public_url:
            self._hosts.add(_hostname(settings.public_url))

    @property
    def needs_token(self) -> bool:
        return bool(self._scopes)

    def scopes(self, authorization: str | None) -> frozenset[Scope] | None:
        """What an `Authorization` value allows, or None for a missing or unknown token."""
        if not self.needs_token:
            return _EVERY_SCOPE
        scheme, _, token = (authorization or "").partition(" ")
        return self._scopes.get(_digest(token.strip())) if scheme.lower() == "bearer" else None

    def allows_host(self, host_header: str) -> bool:
        """An open loopback port answers only to its own names, which stops DNS rebinding."""
        host = _hostname(f"//{host_header}")
        return self._any_host or is_loopback(host) or host in self._hosts
