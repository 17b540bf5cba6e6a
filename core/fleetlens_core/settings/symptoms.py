"""Settings for symptoms."""

from functools import cached_property
from typing import Annotated, Self
from zlib import crc32

from pydantic import Field, field_validator, model_validator

from fleetlens_core.model.symptom import ANY_SYMPTOM, SYMPTOM, SYMPTOM_RATE, Symptom
from fleetlens_core.settings.redaction import check_pattern
from fleetlens_core.settings.section import Identifier, Section

_MAX_CUSTOM = 20  # each is a metric that the cohort scan watches


class CustomSymptom(Section):
    """A symptom of your own. Give either `pattern` or `tool`."""

    pattern: str | None = None
    """A regular expression, in the syntax of Rust's `regex`. A run has the symptom if the first or the last
    2,000 characters of its final reply match, ignoring case. Replies are matched as they arrive, so a change
    does not affect earlier runs."""
    tool: Annotated[str, Field(min_length=1)] | None = None
    """A tool's name, in which `*` stands for any text. A run has the symptom if it calls that tool."""

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            check_pattern(f"(?i){pattern}")
        return pattern

    @model_validator(mode="after")
    def _check_one_rule(self) -> Self:
        if (self.pattern is None) == (self.tool is None):
            raise ValueError("give exactly one of pattern and tool")
        return self


class SymptomSettings(Section):
    """Which signs of a bad run are looked for."""

    disabled: list[Symptom] = []
    """Built-in symptoms to switch off, such as `handover` for an agent whose job is to route people."""
    custom: dict[Identifier, CustomSymptom] = Field(default={}, max_length=_MAX_CUSTOM)
    """Symptoms of your own, by name. Each counts towards `symptom_rate`, and is the metric
    `symptom:<name>`."""

    needs_tools: dict[str, bool] = {}
    """Whether a conversation's first turn without a tool or a retrieval has the symptom `no_tool_used`, by
    agent. For agents that are not listed, Fleetlens learns this from their runs."""

    @field_validator("custom")
    @classmethod
    def _check_names(cls, custom: dict[str, CustomSymptom]) -> dict[str, CustomSymptom]:
        if taken := [name for name in (*Symptom, ANY_SYMPTOM) if name in custom]:
            raise ValueError(f"{taken[0]} is a built-in name; choose another one")
        return custom

    # The next three values are read at every revision of every run, so they are cached.
    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of all the symptoms that are switched on."""
        return (*(symptom.value for symptom in Symptom if symptom not in self.disabled), *self.custom)

    @cached_property
    def patterns_id(self) -> int:
        """Identifies the patterns that the collector looks for in replies. It is 0 if there are none."""
        return _id_of([(name, each.pattern) for name, each in self.custom.items() if each.pattern])

    @cached_property
    def grader(self) -> int:
        """Identifies these settings, as `JudgeSettings.grader` does for a judge. It is 0 for the defaults."""
        custom = [(name, each.pattern, each.tool) for name, each in self.custom.items()]
        return _id_of([*{each.value for each in self.disabled}, *custom, *self.needs_tools.items()])

    @property
    def graded_metrics(self) -> list[str]:
        """The metrics whose meaning depends on these settings."""
        return [SYMPTOM_RATE, *(SYMPTOM + name for name in (Symptom.NO_TOOL_USED, *self.custom))]


def _id_of(parts: list[object]) -> int:
    return crc32("".join(sorted(map(ascii, parts))).encode())
