"""Makes one call to an OpenAI-compatible endpoint, and reads the judge's answer."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

import httpx
import msgspec

from fleetlens_analytics.alerts.http_client import HttpClient
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.judge_call import Result
from fleetlens_core.settings.judges import JudgeSettings
from fleetlens_core.store.fence import ALWAYS_OPEN, Fence

_MAX_REPLY_BYTES = 2**20
_MAX_TOKENS = 10**9
_SEARCHED_CHARS = 50_000  # the answer must be in this much of the end of the text
_MAX_OBJECTS = 200
_THOUGHTS_START = re.compile(r"\s*<(think|thinking)>")
_THOUGHTS_END = re.compile(r"</(?:think|thinking)>")
_OBJECT_START = re.compile(r'\{\s*"')


@dataclass(frozen=True)
class Answer:
    result: Result
    error: str = ""
    passed: bool = False
    reason: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    retry_after: int | None = None
    """The wait that the judge asked for, in nanoseconds."""


class JudgeClient:
    """It has no mutable state, so threads may share one instance."""

    def __init__(self, judge: JudgeSettings, fence: Fence = ALWAYS_OPEN) -> None:
        self._judge = judge
        self._http = HttpClient(_MAX_REPLY_BYTES, fence)
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        try:
            base = httpx.URL(judge.url)
            self._key = judge.api_key.read() if judge.api_key else ""
        except httpx.InvalidURL:
            raise FleetlensError(f"The url of the judge {judge.name} is not valid.") from None
        except FleetlensError as error:
            raise FleetlensError(f"The judge {judge.name} has no api_key: {error}") from None
        if not (self._key.isascii() and self._key.isprintable()):
            raise FleetlensError(f"The api_key of the judge {judge.name} must be one line of ASCII text.")
        if self._key:
            self._headers["authorization"] = f"Bearer {self._key}"
        self._url = base.copy_with(path=f"{base.path.rstrip('/')}/chat/completions")

    def ask(self, messages: list[dict[str, str]], now: int) -> Answer:
        """Block for at most the judge's timeout. A call is never retried, so it is one request."""
        judge = self._judge
        body = json.dumps({**judge.parameters, "model": judge.model, "messages": messages, "stream": False})
        seconds = judge.timeout.total_seconds()
        reply = self._http.request("POST", self._url, body.encode(), self._headers, seconds, now)
        if reply.status_code is None:
            return Answer(Result.TIMEOUT if reply.timed_out else Result.UNREACHABLE, reply.error)
        if reply.error:
            result = Result.RATE_LIMITED if reply.status_code == 429 else Result.HTTP_ERROR
            return Answer(result, reply.error, retry_after=reply.retry_after)
        if reply.body is None:
            return Answer(Result.TOO_LARGE, f"the reply is over {_MAX_REPLY_BYTES // 2**20} MiB")
        answer = read_answer(reply.body)
        return replace(answer, reason=answer.reason.replace(self._key, "[REDACTED]")) if self._key else answer


def read_answer(body: bytes) -> Answer:
    """Read a chat completion. Its tokens are reported even if it holds no answer, since they are paid for."""
    try:
        completion = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return Answer(Result.BAD_ANSWER, "the reply is not JSON")
    counts = (_at(completion, "usage", key) for key in ("prompt_tokens", "completion_tokens"))
    sent, received = (n if type(n) is int and 0 <= n < _MAX_TOKENS else None for n in counts)
    failure = Answer(Result.BAD_ANSWER, input_tokens=sent, output_tokens=received)
    content = _at(completion, "choices", 0, "message", "content")
    if isinstance(content, list):
        content = "".join(text for part in content if isinstance(text := _at(part, "text"), str))
    cut_short = _at(completion, "choices", 0, "finish_reason") == "length"
    found = _final_object(content, cut_short) if isinstance(content, str) else None
    if found is None:
        problem = "reached its token limit before it gave" if cut_short else "did not give"
        return replace(failure, error=f'the model {problem} JSON with a "pass" of true or false')
    reason = found.get("reason")
    # JSON can hold half of a surrogate pair, which cannot be stored.
    reason = reason.encode(errors="replace").decode() if isinstance(reason, str) else ""
    return replace(failure, result=Result.SCORED, passed=found["pass"], reason=reason)


def _final_object(text: str, cut_short: bool) -> dict[str, Any] | None:
    """Return the model's answer from among its thoughts, code fences and remarks, or None if it is unclear.

    A model may write drafts, or quote a grade from the transcript. So if its objects disagree, only one that
    ends the text counts.
    """
    if _THOUGHTS_START.match(text):
        text = "".join(_THOUGHTS_END.split(text, maxsplit=1)[1:])
    found, ends_text = _objects(text)
    if found and (ends_text or (not cut_short and len({each["pass"] for each in found}) == 1)):
        return found[-1]
    return None


def _objects(text: str) -> tuple[list[dict[str, Any]], bool]:
    """Return the JSON objects that have a boolean `pass`, and whether the last of them ends the text."""
    text, decoder = text[-_SEARCHED_CHARS:], json.JSONDecoder(strict=False)
    found, read_until, last_end = [], 0, 0
    for start in [match.start() for match in _OBJECT_START.finditer(text)][-_MAX_OBJECTS:]:
        if start < read_until:
            continue
        try:
            value, read_until = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        if isinstance(value.get("pass"), bool):
            found.append(value)
            last_end = read_until
    return found, not text[last_end:].strip("` \t\r\n")


def _at(value: Any, *path: str | int) -> Any:
    try:
        for key in path:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value
