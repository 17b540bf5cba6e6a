"""The base class of all settings sections, and the value types that several sections use."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, SecretStr, model_validator

from fleetlens_core.errors import FleetlensError

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER_AND_UNIT = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d|w)\s*")
_MAX_DURATION = timedelta(days=3650)  # so that expiry dates fit in ClickHouse's DateTime


class Section(BaseModel):
    """A group of settings. Each field's docstring becomes its entry in the settings reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )


def parse_duration(value: object) -> timedelta:
    """Parse a duration such as `30s` or `1h30m`. A number without a unit means seconds."""
    if isinstance(value, timedelta):
        return value
    text = str(value).strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        text += "s"
    if not text or _NUMBER_AND_UNIT.sub("", text):
        raise ValueError(f"{text[:40]!r} is not a duration; write it like 500ms, 30s, 5m, 6h or 7d")
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _NUMBER_AND_UNIT.findall(text))
    if seconds > _MAX_DURATION.total_seconds():
        raise ValueError("a duration can be at most 3650d")
    return timedelta(seconds=seconds)


Duration = Annotated[timedelta, BeforeValidator(parse_duration)]
Bytes = Annotated[ByteSize, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Secret(Section):
    """A secret value. In the settings it is written as plain text, as `{file: PATH}` or as `{env: NAME}`."""

    value: SecretStr | None = None
    """The value, written directly in the settings."""
    file: Path | None = None
    """A file that contains the value."""
    env: str | None = None
    """An environment variable that contains the value."""

    @model_validator(mode="before")
    @classmethod
    def _accept_text(cls, given: object) -> object:
        if not isinstance(given, str | dict | Secret):
            raise ValueError("must be text in quotes, {file: PATH} or {env: NAME}")
        return {"value": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if [self.value, self.file, self.env].count(None) != 2:
            raise ValueError("give the text itself, or exactly one of file and env")
        return self

    def read(self) -> str:
        if self.file:
            try:
                text = self.file.read_text("utf-8-sig")
            except OSError as error:
                raise FleetlensError(f"cannot read {self.file}: {error.strerror}") from None
            except UnicodeError:
                raise FleetlensError(f"{self.file} is not UTF-8 text") from None
        else:
            text = self.value.get_secret_value() if self.value else os.environ.get(self.env or "", "")
        if not text.strip():
            raise FleetlensError(f"{self.file or self.env or 'a value'} is missing or empty")
        return text.strip()
