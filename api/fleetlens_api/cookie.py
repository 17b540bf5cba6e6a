"""The cookie that stands for a token in a browser.

It holds an expiry signed with the token, never the token: browsers send cookies to every port of a
host. Any replica can check it, and replacing or removing the token signs its holders out.
"""

import hashlib
import hmac

from fleetlens_core.access import Access
from fleetlens_core.clock import DAY, SECOND, Clock
from fleetlens_core.settings.access import Scope

COOKIE = "fleetlens"
LIFETIME = 7 * DAY  # one on-call shift


def _signed(token: str, expiry: str) -> str:
    return f"{expiry}.{hmac.new(token.encode(), f'sign-in:{expiry}'.encode(), hashlib.sha256).hexdigest()}"


class Cookies:
    def __init__(self, access: Access, clock: Clock) -> None:
        self._access = access
        self._clock = clock

    def issue(self, token: str) -> str | None:
        """None unless the token may read."""
        if Scope.READ not in (self._access.scopes(f"Bearer {token}") or ()):
            return None
        return _signed(token.strip(), str((self._clock.now() + LIFETIME) // SECOND))

    def scopes(self, cookie: str) -> frozenset[Scope] | None:
        """None for a cookie that is missing, altered or expired."""
        expiry = cookie.partition(".")[0]
        for token in self._access.tokens() if cookie.isascii() else ():
            if hmac.compare_digest(_signed(token, expiry), cookie):
                current = self._clock.now() < int(expiry) * SECOND
                return self._access.scopes(f"Bearer {token}") if current else None
        return None
