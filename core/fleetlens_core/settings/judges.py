"""Settings for judges: models that score a sample of runs."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated
from urllib.parse import urlsplit

import xxhash
from pydantic import AfterValidator, Field, JsonValue

from fleetlens_core.settings.redaction import RedactionSettings
from fleetlens_core.settings.section import Duration, Secret, Section

_MAX_JUDGES = 10


def _check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or " " in url:
        raise ValueError("must be a URL such as http://localhost:11434/v1")
    if "@" in parts.netloc:
        raise ValueError("must not hold a user name or a password; use api_key")
    if parts.path.rstrip("/").endswith("/chat/completions"):
        raise ValueError("leave out /chat/completions, which Fleetlens adds")
    return url


def _check_parameters(parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if taken := sorted(parameters.keys() & {"model", "messages", "stream"}):
        raise ValueError(f"Fleetlens sets {taken[0]} itself")
    return parameters


class JudgeSettings(Section):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
    """The name of the judge's score. Choose one that no agent or grader sends."""
    question: str = Field(max_length=4_000, pattern=r"\S")
    """A question about a run, to which "yes" is the good answer."""
    url: Annotated[str, AfterValidator(_check_url)]
    """The base URL of an OpenAI-compatible API. Transcripts are posted to its `/chat/completions`."""
    model: str = Field(min_length=1, max_length=200)
    """The model to ask for. Name a fixed version, because Fleetlens cannot see an alias move."""
    api_key: Secret | None = None
    """Sent as a bearer token. Only the process that calls the judge reads it."""
    runs_per_hour: int = Field(default=100, ge=1, le=1_000_000)
    """The most calls to this judge in any hour, for the whole installation. Failed calls count too."""
    timeout: Annotated[Duration, Field(gt=timedelta(0), le=timedelta(minutes=10))] = timedelta(minutes=1)
    """The time limit for one call, from connecting until the last byte of the reply."""
    concurrency: int = Field(default=4, ge=1, le=64)
    """The most calls that wait for an answer at one time."""
    max_transcript_chars: int = Field(default=12_000, ge=1_000, le=2_000_000)
    """A longer transcript is cut, keeping the task and the end. The default is about 3,000 tokens of English,
    which fits the default window of a local model server."""
    parameters: Annotated[dict[str, JsonValue], AfterValidator(_check_parameters)] = {}
    """More fields for each request, such as `temperature`. There are none by default, because each field is
    refused by some model."""

    @property
    def grader(self) -> int:
        """An id for all that decides how this judge grades. Scores are compared only if their ids match."""
        deciding = [self.model, self.question.split(), self.max_transcript_chars, self.parameters]
        return xxhash.xxh32_intdigest(json.dumps(deciding, sort_keys=True).encode())


def check_judges(judges: Sequence[JudgeSettings], redaction: RedactionSettings) -> None:
    """Raise ValueError if the judges do not fit each other, or the other settings."""
    if judges and not redaction.store_content:
        raise ValueError(
            "a judge reads stored prompts and replies, but redaction.store_content is false;"
            " remove the judges or store content"
        )
    if len(judges) > _MAX_JUDGES:
        raise ValueError(f"there can be at most {_MAX_JUDGES} judges")
    names = [judge.name for judge in judges]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two judges are named {repeated[0]!r}; give each its own name")
