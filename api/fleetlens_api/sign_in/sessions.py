"""Browser sessions. A session is a signed cookie, and the store holds only those that were signed out.

The cookie holds no scopes or limits. They come from the settings at each request, so a removed token or a
changed group applies to existing sessions. It never holds a token either, because browsers send cookies to
every port of a host.
"""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor

import msgspec

from fleetlens_api import cookies
from fleetlens_api.sign_in.groups import caller_as, mapped_groups
from fleetlens_core.access import Access
from fleetlens_core.caller import Caller
from fleetlens_core.clock import nanoseconds
from fleetlens_core.errors import FleetlensError
from fleetlens_core.queries.sign_outs import SignOut, add_sign_out, is_signed_out
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope
from fleetlens_core.settings.sign_on import SignOnSettings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.watched_files import WatchedFiles

_MIN_KEY_LENGTH = 16  # characters; a shorter key could be guessed from one cookie
_MAX_CONCURRENT_LOOKUPS = 2


class Session(msgspec.Struct, frozen=True, array_like=True):
    """A token's session is signed with that token. A person's is signed with the session secret."""

    id: str
    started_at: int
    person: str = ""
    groups: tuple[str, ...] = ()
    """The person's groups that the settings listed when they signed in."""
    chosen_group: str = ""


class Sessions:
    def __init__(self, settings: Settings, access: Access, store: Store, sign_on: SignOnSettings | None):
        self._access, self._store, self._queries = access, store, settings.queries
        self._sign_on = sign_on
        self._key = _watch_key(sign_on) if sign_on else None
        # Threads of their own, so that a hanging ClickHouse cannot take those that the probes need.
        self._lookups = ThreadPoolExecutor(_MAX_CONCURRENT_LOOKUPS, "sessions")

    @property
    def key(self) -> str:
        """The key that signs the cookies of sign-on."""
        assert self._key, "sign-on is not configured"
        return self._key.current()

    def new(self, person: str = "", groups: tuple[str, ...] = ()) -> Session:
        return Session(secrets.token_urlsafe(16), self._store.clock.now(), person, groups)

    def for_token(self, token: str) -> str | None:
        """Return a new session's cookie, or None if the token does not have the `read` scope."""
        caller = self._access.caller(f"Bearer {token}")
        if caller is None or Scope.READ not in caller.scopes:
            return None
        return cookies.sign(self.new(), token.strip())

    def ends_at(self, session: Session) -> int:
        if session.person and self._sign_on:
            return session.started_at + nanoseconds(self._sign_on.session_lifetime)
        return session.started_at + cookies.COOKIE_LIFETIME

    async def check(self, cookie: str) -> tuple[Session, Caller] | None:
        """Return the cookie's session and its caller, or None if there is no such session any more.

        Raise `StoreError` if it cannot be told whether the session was signed out.
        """
        session, caller = self._read(cookie)
        if session is None or caller is None:
            return None
        lookup = self._lookups.submit(is_signed_out, self._store, session.id, self._queries.limits())
        try:
            async with asyncio.timeout(self._queries.timeout.total_seconds()):
                return None if await asyncio.wrap_future(lookup) else (session, caller)
        except TimeoutError:
            raise StoreError("ClickHouse did not answer within queries.timeout.") from None

    def end(self, cookie: str) -> None:
        """End the session on every replica. Raise `StoreError` if that could not be recorded."""
        session, _ = self._read(cookie)
        if session and not is_signed_out(self._store, session.id, self._queries.limits()):
            expires_at = session.started_at + cookies.COOKIE_LIFETIME
            add_sign_out(self._store, SignOut(session=session.id, expires_at=expires_at))

    def _read(self, cookie: str) -> tuple[Session | None, Caller | None]:
        """The caller is None if the session has expired, or if the settings no longer give it access."""
        session, caller = self._of_person(cookie) or self._of_token(cookie) or (None, None)
        expired = session is not None and self._store.clock.now() >= self.ends_at(session)
        return session, None if expired else caller

    def _of_person(self, cookie: str) -> tuple[Session, Caller | None] | None:
        if not (self._sign_on and (session := cookies.verify(Session, cookie, self.key))):
            return None
        groups = mapped_groups(self._sign_on, session.groups, session.chosen_group)
        return session, caller_as(session.person, groups[0], groups) if groups else None

    def _of_token(self, cookie: str) -> tuple[Session, Caller | None] | None:
        for token in self._access.tokens():
            if session := cookies.verify(Session, cookie, token):
                # Whoever holds a token can sign any content with it, so trust no more than its id and time.
                return Session(session.id, session.started_at), self._access.caller(f"Bearer {token}")
        return None


def _watch_key(settings: SignOnSettings) -> WatchedFiles[str]:
    secret = settings.session_secret or settings.client_secret
    name = "sign_on.session_secret" if settings.session_secret else "sign_on.client_secret"

    def load(_: str | None) -> str:
        try:
            key = secret.read()
        except FleetlensError as error:
            raise FleetlensError(f"{name}: {error}.") from None
        if len(key) < _MIN_KEY_LENGTH:
            raise FleetlensError(
                f"{name} is too short to sign cookies with. Set sign_on.session_secret to at least"
                f" {_MIN_KEY_LENGTH} random characters."
            )
        return key

    return WatchedFiles([secret.file] if secret.file else [], load)
