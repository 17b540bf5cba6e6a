"""Talks to the OpenID provider: the authorization code flow, with PKCE. Authlib checks the tokens."""

import asyncio
import logging
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx2
import msgspec
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client.errors import InvalidIDTokenError
from authlib.integrations.starlette_client import OAuth, StarletteOAuth2App

from fleetlens_core.clock import MINUTE, SECOND, Clock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.sign_on import SignOnSettings
from fleetlens_core.watched_files import WatchedFiles

_LOG = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_CLOCK_SKEW_SECONDS = 60
_DISCOVERY_LIFETIME = 10 * MINUTE
_RETRY_DISCOVERY = 5 * SECOND
_MAX_NAME_LENGTH = 200  # the longest author that an action can have


class RefusedError(FleetlensError):
    """The provider's answer does not prove who the person is."""


class ProviderError(FleetlensError):
    """The provider cannot be reached, or its answer cannot be understood."""


class Attempt(msgspec.Struct, frozen=True, array_like=True):
    """A sign-in that has begun. The browser keeps it in a cookie, so that any replica can finish it."""

    state: str
    nonce: str
    code_verifier: str
    started_at: int
    next: str


@dataclass(frozen=True)
class Person:
    name: str
    groups: list[str] | None
    """None if the provider sent no groups claim."""


class Provider:
    """It first contacts the provider when somebody signs in, so start-up does not depend on it."""

    def __init__(self, settings: SignOnSettings, callback_url: str, clock: Clock) -> None:
        self._settings, self._callback_url, self._clock = settings, callback_url, clock
        secret = settings.client_secret
        try:
            self._secret = WatchedFiles([secret.file] if secret.file else [], lambda _: secret.read())
            self._trusted = ssl.create_default_context(cafile=settings.ca_file)
        except FleetlensError as error:
            raise FleetlensError(f"sign_on.client_secret: {error}.") from None
        except OSError as error:
            raise FleetlensError(f"sign_on.ca_file has no usable certificate: {error}.") from None
        self._discovering = asyncio.Lock()
        self._discovered: StarletteOAuth2App | str = ""
        """The client, or the reason why there is none."""
        self._discover_at = 0

    async def begin(self, next: str) -> tuple[str, Attempt]:
        """Return the provider's address to send the browser to, and what the browser must bring back."""
        client = await self._client()
        with _explained():
            made = await client.create_authorization_url(self._callback_url)
        attempt = Attempt(made["state"], made["nonce"], made["code_verifier"], self._clock.now(), next)
        return made["url"], attempt

    async def finish(self, attempt: Attempt, answer: Mapping[str, str]) -> Person:
        """`answer` is the query with which the browser returned. Its state must be the attempt's."""
        settings = self._settings
        if answer.get("iss", settings.issuer) != settings.issuer:  # RFC 9207
            raise RefusedError("The answer is from another issuer than sign_on.issuer.")
        if "code" not in answer:
            reason = ": ".join(answer[name] for name in ("error", "error_description") if name in answer)
            raise RefusedError(f"The provider did not sign you in ({reason or 'it gave no reason'}).")
        client = await self._client()
        client.client_secret = self._secret.current()
        with _explained():
            token = await client.fetch_access_token(
                self._callback_url, code=answer["code"], code_verifier=attempt.code_verifier
            )
            # Sign-ins are rare, so always use the keys of this moment: a new one works, an old one does not.
            await client.fetch_jwk_set(force=True)
            identity = await client.parse_id_token(token, attempt.nonce, leeway=_CLOCK_SKEW_SECONDS)
            if identity is None:
                raise RefusedError("The provider sent no ID token.")
            claims: dict[str, Any] = dict(identity)
            missing = [each for each in (settings.groups_claim, settings.name_claim) if not claims.get(each)]
            if missing and "userinfo_endpoint" in client.server_metadata:
                # Given the ID token's claims, Authlib checks that the userinfo is about the same person.
                more = await client.userinfo(token={**token, "userinfo": identity})
                claims |= {each: more[each] for each in missing if each in more}
        name = str(claims.get(settings.name_claim) or claims["sub"])
        return Person(name[:_MAX_NAME_LENGTH], _group_names(claims.get(settings.groups_claim)))

    async def _client(self) -> StarletteOAuth2App:
        """A failure is remembered briefly too, so that strangers cannot flood the provider through us."""
        async with self._discovering:
            if self._clock.now() >= self._discover_at:
                try:
                    self._discovered, lifetime = await self._discover(), _DISCOVERY_LIFETIME
                except (ProviderError, RefusedError) as error:
                    _LOG.warning("Nobody can sign on: %s", error)
                    self._discovered, lifetime = str(error), _RETRY_DISCOVERY
                self._discover_at = self._clock.now() + lifetime
        if isinstance(self._discovered, str):
            raise ProviderError(self._discovered)
        return self._discovered

    async def _discover(self) -> StarletteOAuth2App:
        settings = self._settings
        client: StarletteOAuth2App = OAuth().register(
            "provider",
            issuer=settings.issuer,
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_id=settings.client_id,
            client_secret=self._secret.current(),
            client_kwargs={
                "scope": " ".join(dict.fromkeys(["openid", *settings.request_scopes])),
                "code_challenge_method": "S256",
                "timeout": _TIMEOUT_SECONDS,
                "verify": self._trusted,
            },
        )
        with _explained():
            methods = (await client.load_server_metadata()).get("token_endpoint_auth_methods_supported")
        if methods and "client_secret_basic" not in methods:
            client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
        return client


def _group_names(claim: object) -> list[str] | None:
    """Some providers write a single group without a list."""
    if claim is None:
        return None
    return [str(each) for each in (claim if isinstance(claim, list) else [claim])]


@contextmanager
def _explained() -> Iterator[None]:
    """Turn the libraries' errors into a refusal, or a fault of the provider."""
    try:
        yield
    except InvalidIDTokenError as error:
        raise RefusedError(f"The provider's ID token is not valid ({_reason(error)}).") from error
    except AuthlibBaseError as error:
        raise RefusedError(f"The provider's answer was not accepted ({_reason(error)}).") from error
    except httpx2.HTTPStatusError as error:
        status, url = error.response.status_code, error.request.url
        raise ProviderError(f"The provider answered {status} at {url}.") from error
    except httpx2.HTTPError as error:
        raise ProviderError(f"The provider cannot be reached ({error!r}).") from error
    except RefusedError:
        raise
    except Exception as error:  # for a malformed document, Authlib raises whatever Python does
        raise ProviderError(f"The provider's answer cannot be understood ({error!r}).") from error


def _reason(error: AuthlibBaseError) -> str:
    return ": ".join(filter(None, (error.error, error.description)))
