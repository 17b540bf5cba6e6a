"""Settings for symptoms."""

import re
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from fleetlens_core.model.symptom import ANY_SYMPTOM, Symptom
from fleetlens_core.settings.section import Identifier, Section

_MAX_CUSTOM = 20  # each is a metric that the cohort scan watches


class CustomSymptom(Section):
    """A symptom of your own. Give either `pattern` or `tool`."""

    pattern: str | None = None
    """A regular expression. A run has the symptom if the first or the last 2,000 characters of its final
    reply match, ignoring case. Replies are matched as they arrive, so a change does not affect earlier
    runs."""
    tool: Annotated[str, Field(min_length=1)] | None = None
    """A tool's name, in which `*` stands for any text. A run has the symptom if it calls that tool."""

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and re.search(pattern, ""):
                raise ValueError("matches empty text, so every run would have the symptom")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from error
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

    @property
    def names(self) -> list[str]:
        """The names of all the symptoms that are switched on."""
        return [*(symptom.value for symptom in Symptom if symptom not in self.disabled), *self.custom]
