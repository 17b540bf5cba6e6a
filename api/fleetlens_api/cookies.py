"""The cookie that a browser gets by signing in."""

import hashlib
import hmac

from fleetlens_core.access import Access
from fleetlens_core.caller import Caller
from fleetlens_core.clock import DAY, SECOND, Clock
from fleetlens_core.settings.access import Scope

COOKIE_NAME = "fleetlens"
COOKIE_LIFETIME = 7 * DAY  # one on-call shift


class SignInCookies:
    """Issues and checks the cookie that a browser sends instead of a token.

    The cookie holds an expiry time signed with the token. It never holds the token itself, because browsers
    send cookies to every port of a host. Any replica can check the cookie. Replacing or removing a token
    signs out everyone who signed in with it.
    """

    def __init__(self, access: Access, clock: Clock) -> None:
        self._access = access
        self._clock = clock

    def issue(self, token: str) -> str | None:
        """Return a cookie for the token, or None if the token does not have the `read` scope."""
        caller = self._access.caller(f"Bearer {token}")
        if caller is None or Scope.READ not in caller.scopes:
            return None
        return _sign(token.strip(), str((self._clock.now() + COOKIE_LIFETIME) // SECOND))

    def caller(self, cookie: str) -> Caller | None:
        """Return who the cookie belongs to, or None if the cookie is missing, altered or expired."""
        expiry = cookie.partition(".")[0]
        for token in self._access.tokens() if cookie.isascii() else ():
            if hmac.compare_digest(_sign(token, expiry), cookie):
                expired = self._clock.now() >= int(expiry) * SECOND
                return None if expired else self._access.caller(f"Bearer {token}")
        return None


def _sign(token: str, expiry: str) -> str:
    return f"{expiry}.{hmac.new(token.encode(), f'sign-in:{expiry}'.encode(), hashlib.sha256).hexdigest()}"
