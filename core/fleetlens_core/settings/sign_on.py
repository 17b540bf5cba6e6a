"""Settings for single sign-on with OpenID Connect."""

from datetime import timedelta
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, FilePath, field_validator, model_validator

from fleetlens_core.settings.access import AccessSettings, Scope, Where
from fleetlens_core.settings.section import Duration, Secret, Section

MAX_SESSION = timedelta(days=7)  # one on-call shift

_Name = Annotated[str, Field(min_length=1, max_length=500)]


class GroupSettings(Section):
    name: _Name
    """The group, exactly as the provider writes it in the groups claim."""
    scopes: list[Scope]
    """What its members may do. It must include `read` or `admin`."""
    where: Where = {}
    """Limits its members to runs with these values, like a token's `where`."""

    @model_validator(mode="after")
    def _check_scopes(self) -> Self:
        if {Scope.READ, Scope.ADMIN}.isdisjoint(self.scopes):
            raise ValueError("scopes must include read or admin, or the group could open no page")
        return self


class SignOnSettings(Section):
    issuer: str
    """The provider's issuer URL, exactly as its discovery document gives it."""
    client_id: _Name
    """The id with which Fleetlens is registered at the provider."""
    client_secret: Secret
    """That client's secret. A file is read again when it changes."""
    session_secret: Secret | None = None
    """The key that signs people's cookies. It must be the same on every replica. If null, the client secret
    is used. Replacing it signs everyone out."""
    groups: list[GroupSettings] = Field(min_length=1)
    """Who may sign in. A person in several of these groups starts with the first, and can switch."""
    groups_claim: _Name = "groups"
    """The claim that lists a person's groups, in the ID token or else in the provider's userinfo."""
    name_claim: _Name = "email"
    """The claim that is recorded with a person's actions. If it is missing, `sub` is used."""
    request_scopes: list[_Name] = ["email", "profile"]
    """The OAuth scopes to ask for, besides `openid`. Add `groups` if the provider needs it."""
    session_lifetime: Annotated[Duration, Field(ge=timedelta(minutes=1), le=MAX_SESSION)] = timedelta(
        hours=12
    )
    """How long a person stays signed in, up to 7d. Their groups are read only when they sign in, so this is
    also how long access can outlast their removal at the provider."""
    ca_file: FilePath | None = None
    """The certificate authorities to trust for the provider, in PEM format. If null, the system's are
    used."""

    @field_validator("issuer")
    @classmethod
    def _check_issuer(cls, issuer: str) -> str:
        url = urlsplit(issuer)
        is_local = url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1")
        if not (is_local or (url.scheme == "https" and url.hostname)):
            raise ValueError("must be an https:// URL, unless the provider is on localhost")
        if url.query or url.fragment or url.username or "/.well-known/" in url.path:
            raise ValueError("give only the issuer, without /.well-known/, a query or credentials")
        return issuer

    @field_validator("groups")
    @classmethod
    def _check_groups(cls, groups: list[GroupSettings]) -> list[GroupSettings]:
        names = [group.name for group in groups]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the group {repeated[0]!r} is listed twice")
        return groups


def check_sign_on(access: AccessSettings, public_url: str | None) -> None:
    """Refuse other settings that do not fit with sign-on."""
    if not access.tokens or access.allow_anonymous:
        raise ValueError(
            "sign_on needs access.tokens, and cannot be used with access.allow_anonymous. Agents cannot sign"
            " on, and without tokens every port is open to anyone. List at least one, with the ingest scope"
        )
    if public_url is None or urlsplit(public_url).path.strip("/"):
        raise ValueError(
            "sign_on needs a public_url without a path, such as https://fleetlens.example.com."
            " The provider sends people back to it"
        )
