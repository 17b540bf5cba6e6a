"""Checks bearer tokens and `Host` headers, in the same way on every port."""

import hashlib
import hmac
import ipaddress
from functools import partial, reduce
from urllib.parse import urlsplit

from fleetlens_core.caller import ANYONE, Caller
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import TokenSettings
from fleetlens_core.watched_files import WatchedFiles

_MIN_SAFE_TOKEN_LENGTH = 16  # characters


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _digest(token: str) -> bytes:
    # Tokens are compared by digest, so that the time a comparison takes reveals nothing about them.
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_internal(host: str) -> bool:
    """Return True for an IP address, or a name that cannot be in public DNS.

    Such hosts are safe from DNS rebinding, which needs a public name.
    """
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(host) and ("." not in host or host.rstrip(".").endswith((".svc", ".svc.cluster.local")))
    return True


def _load_token(source: TokenSettings, earlier: tuple[str, bytes] | None) -> tuple[str, bytes]:
    """Return the token and its digest. Reject a replacement that looks like a half-written file."""
    token = source.read()
    if earlier and token != (old := earlier[0]):
        if not token.isprintable():
            raise FleetlensError("A token must be one line of text.")
        if len(token) < min(len(old), _MIN_SAFE_TOKEN_LENGTH) or old.startswith(token):
            raise FleetlensError("The new token looks cut short. If it is correct, restart to use it.")
    return token, _digest(token)


class Access:
    """Decides what a request may do.

    Token files are read again when they change. Whether any token is required is decided at start-up.
    """

    def __init__(self, settings: Settings) -> None:
        self._tokens = [
            (
                WatchedFiles([token.file] if token.file else [], partial(_load_token, token)),
                Caller.of(token.recorded_name, token.scopes, token.where, is_named=bool(token.name)),
            )
            for token in settings.access.tokens
        ]
        self.needs_token = bool(self._tokens)
        self._on_network = not is_loopback(settings.host)
        # Without `allowed_hosts`, Fleetlens cannot know which names senders on the network use for it.
        self._any_host = self.needs_token or (self._on_network and not settings.access.allowed_hosts)
        self._hosts = {_hostname(f"//{host}") or host.lower() for host in settings.access.allowed_hosts}
        if settings.public_url:
            self._hosts.add(_hostname(settings.public_url))

    def tokens(self) -> list[str]:
        """Return the tokens that are valid now."""
        return [source.current()[0] for source, _ in self._tokens]

    def caller(self, authorization: str | None) -> Caller | None:
        """Return who an `Authorization` header belongs to, or None if its token is missing or unknown.

        A token that is listed several times has the scopes and the limits of all its entries.
        """
        if not self.needs_token:
            return ANYONE
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        digest = _digest(token.strip())
        found = [each for source, each in self._tokens if hmac.compare_digest(source.current()[1], digest)]
        return reduce(Caller.joined, found) if found else None

    def allows_host(self, host_header: str) -> bool:
        """Return True if a request with this `Host` header may be answered.

        Without tokens, a port answers only to its own names. This prevents DNS rebinding attacks.
        """
        if self._any_host:
            return True
        host = _hostname(f"//{host_header}")
        return is_loopback(host) or host in self._hosts or (self._on_network and _is_internal(host))
