"""Single sign-on: to the provider and back, and the page on which a person switches between their groups.

These routes exist only if `sign_on` is set.
"""

import logging
from typing import Annotated

import msgspec
from fastapi import APIRouter, Form, Request, Response

from fleetlens_api import cookies
from fleetlens_api.dependencies import SettingsDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.pages.rendering import redirect, render
from fleetlens_api.pages.sign_in import START_PATH, safe_target, sign_in_page, too_many_failures
from fleetlens_api.sign_in.failures import Failures, address_of
from fleetlens_api.sign_in.groups import caller_as, mapped_groups
from fleetlens_api.sign_in.provider import Attempt, Person, Provider, ProviderError, RefusedError
from fleetlens_api.sign_in.sessions import Session, Sessions
from fleetlens_core.clock import DAY, MINUTE
from fleetlens_core.settings import Settings

_LOG = logging.getLogger(__name__)

router = APIRouter(include_in_schema=False)

CALLBACK_PATH = "/sign-in/callback"

_ATTEMPT_COOKIE = "fleetlens-attempt-"  # then the state, so that several tabs can sign in at once
_ATTEMPT_LIFETIME = 15 * MINUTE
_BROWSER_COOKIE = "fleetlens-browser"
_BROWSER_LIFETIME = 365 * DAY
_MAX_TARGET_LENGTH = 1200  # so that an attempt fits in a cookie
_MAX_PROBLEM_LENGTH = 400


class KnownBrowser(msgspec.Struct, frozen=True, array_like=True):
    """Gives a browser that has signed in before its own rate limit, which no stranger can use up."""

    person: str


def callback_url(settings: Settings) -> str:
    """It never comes from a request, whose scheme and host a proxy may have changed."""
    return f"{settings.public_url}".rstrip("/") + CALLBACK_PATH


@router.get(START_PATH)
async def start_sign_on(request: Request, next: str = "/") -> Response:
    provider: Provider = request.app.state.provider
    try:
        url, attempt = await provider.begin(safe_target(next) if len(next) <= _MAX_TARGET_LENGTH else "/")
    except (ProviderError, RefusedError) as error:
        return sign_in_page(request, next, 503, str(error)[:_MAX_PROBLEM_LENGTH])
    response = redirect(url)
    _set_cookie(request, response, _ATTEMPT_COOKIE + attempt.state, attempt, _ATTEMPT_LIFETIME, CALLBACK_PATH)
    return response


@router.get(CALLBACK_PATH)
async def finish_sign_on(request: Request, state: str = "") -> Response:
    sessions: Sessions = request.app.state.sessions
    failures: Failures = request.app.state.failures
    attempt = cookies.verify(Attempt, request.cookies.get(_ATTEMPT_COOKIE + state, ""), sessions.key)
    now = request.app.state.clock.now()
    if attempt is None or attempt.state != state or now >= attempt.started_at + _ATTEMPT_LIFETIME:
        # Counted apart, because any site can send a browser here.
        if seconds := failures.count(("state", address_of(request))):
            return too_many_failures(request, "/", seconds)
        problem = "This sign-in has expired, or began in another browser (its state is not known). Try again."
        return _failed(request, "/", 401, problem)

    known = cookies.verify(KnownBrowser, request.cookies.get(_BROWSER_COOKIE, ""), sessions.key)
    client = "code", known or address_of(request)
    if seconds := failures.count(client):
        return too_many_failures(request, attempt.next, seconds)
    try:
        person = await request.app.state.provider.finish(attempt, request.query_params)
    except (ProviderError, RefusedError) as error:
        response = _failed(request, attempt.next, 401 if isinstance(error, RefusedError) else 503, str(error))
    else:
        failures.take_back(client)
        response = _admit(request, person, attempt.next)
    response.delete_cookie(_ATTEMPT_COOKIE + state, CALLBACK_PATH)
    return response


@router.get("/account")
def show_account(request: Request, settings: SettingsDep, next: str = "/") -> Response:
    session = _session_of_person(request)
    assert settings.sign_on
    groups = mapped_groups(settings.sign_on, session.groups, session.chosen_group)
    choices = [(group.name, caller_as(session.person, group, groups)) for group in groups]
    ends_at = request.app.state.sessions.ends_at(session)
    return render(request, "account.html", choices=choices, ends_at=ends_at, next=safe_target(next))


@router.post("/account")
def switch_group(
    request: Request, group: Annotated[str, Form()], next: Annotated[str, Form()] = "/"
) -> Response:
    session = _session_of_person(request)
    if group not in session.groups:
        raise ApiError(Code.FORBIDDEN, "You were not in that group when you signed in.")
    response = redirect(safe_target(next))
    _set_session(request, response, msgspec.structs.replace(session, chosen_group=group))
    return response


def _session_of_person(request: Request) -> Session:
    session: Session | None = request.state.session
    if session is None or not session.person:
        raise ApiError(Code.NOT_FOUND, "You are using a token, which has no account.")
    return session


def _admit(request: Request, person: Person, next: str) -> Response:
    settings, sessions = request.app.state.settings.sign_on, request.app.state.sessions
    groups = tuple(group.name for group in mapped_groups(settings, person.groups or ()))
    if not groups:
        return _failed(request, next, 403, _why_no_access(person, settings.groups_claim))
    session = sessions.new(person.name, groups)
    largest = msgspec.structs.replace(session, chosen_group=max(groups, key=len))
    if len(cookies.sign(largest, sessions.key)) > cookies.MAX_COOKIE_LENGTH:
        problem = f"{person.name} is in {len(groups)} of sign_on.groups, which is more than fit in a cookie."
        return _failed(request, next, 403, problem)
    response = redirect(next)
    _set_session(request, response, session)
    known = KnownBrowser(person.name)
    _set_cookie(request, response, _BROWSER_COOKIE, known, _BROWSER_LIFETIME, CALLBACK_PATH)
    return response


def _why_no_access(person: Person, claim: str) -> str:
    start = f"You signed in as {person.name}, but"
    if person.groups is None:
        return (
            f'{start} the provider sent no "{claim}" claim. You may be in no group. Or ask whoever runs'
            " Fleetlens to check sign_on.groups_claim and sign_on.request_scopes."
        )
    return (
        f"{start} none of your groups has access. Ask whoever runs Fleetlens to add one to sign_on.groups."
        f" Your groups: {', '.join(person.groups) or 'none'}."
    )


def _failed(request: Request, next: str, status: int, problem: str) -> Response:
    if len(problem) > _MAX_PROBLEM_LENGTH:
        problem = f"{problem[:_MAX_PROBLEM_LENGTH]}…"
    _LOG.warning("A sign-on from %s failed: %r", address_of(request), problem)
    return sign_in_page(request, next, status, problem)


def _set_session(request: Request, response: Response, session: Session) -> None:
    lifetime = request.app.state.sessions.ends_at(session) - request.app.state.clock.now()
    _set_cookie(request, response, cookies.COOKIE_NAME, session, lifetime, "/")


def _set_cookie(
    request: Request, response: Response, name: str, content: msgspec.Struct, lifetime: int, path: str
) -> None:
    value = cookies.sign(content, request.app.state.sessions.key)
    secure = request.app.state.settings.public_url.startswith("https:")
    cookies.set_cookie(response, name, value, lifetime, secure=secure, path=path)
