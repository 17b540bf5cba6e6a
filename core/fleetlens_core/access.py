"""Bearer tokens and their scopes, checked the same way on every port."""

import hashlib
import hmac
import ipaddress
from functools import partial
from urllib.parse import urlsplit

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope, TokenSettings
from fleetlens_core.watched_files import WatchedFiles

_EVERY_SCOPE = frozenset(Scope)
_GUESSABLE_BELOW = 16  # characters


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


def _is_internal(host: str) -> bool:
    """Return True for an address, or a name that public DNS cannot hold. Rebinding needs a public name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(host) and ("." not in host or host.rstrip(".").endswith((".svc", ".svc.cluster.local")))
    return True


def _load_token(source: TokenSettings, earlier: tuple[str, bytes] | None) -> tuple[str, bytes]:
    """The token and its digest."""
    token = source.read()
    if earlier and token != (old := earlier[0]):
        if not token.isprintable():
            raise FleetlensError("A token must be one line of text.")
        if len(token) < min(len(old), _GUESSABLE_BELOW) or old.startswith(token):
            raise FleetlensError("The new token looks cut short. If it is right, restart to use it.")
    return token, _digest(token)


class Access:
    """Follows changes to token files. Whether a token is needed at all is fixed at start-up."""

    def __init__(self, settings: Settings) -> None:
        self._tokens = [
            (
                WatchedFiles([token.file] if token.file else [], partial(_load_token, token)),
                _EVERY_SCOPE if Scope.ADMIN in token.scopes else frozenset(token.scopes),
            )
            for token in settings.access.tokens
        ]
        self.needs_token = bool(self._tokens)
        self._on_network = not is_loopback(settings.host)
        # Without a list, the names by which senders reach a port on the network are not known.
        self._any_host = self.needs_token or (self._on_network and not settings.access.allowed_hosts)
        self._hosts = {_hostname(f"//{host}") or host.lower() for host in settings.access.allowed_hosts}
        if settings.public_url:
            self._hosts.add(_hostname(settings.public_url))

    def tokens(self) -> list[str]:
        """The tokens that are valid now."""
        return [source.current()[0] for source, _ in self._tokens]

    def scopes(self, authorization: str | None) -> frozenset[Scope] | None:
        """What an `Authorization` value allows, or None for a missing or unknown token."""
        if not self.needs_token:
            return _EVERY_SCOPE
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        digest = _digest(token.strip())
        held = [scopes for source, scopes in self._tokens if hmac.compare_digest(source.current()[1], digest)]
        return frozenset().union(*held) or None

    def allows_host(self, host_header: str) -> bool:
        """A port without tokens answers only to its own names, which stops DNS rebinding."""
        if self._any_host:
            return True
        host = _hostname(f"//{host_header}")
        return is_loopback(host) or host in self._hosts or (self._on_network and _is_internal(host))
