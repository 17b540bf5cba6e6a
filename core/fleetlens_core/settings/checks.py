"""The checks for silent failures."""

import re

from pydantic import field_validator

from fleetlens_core.settings.clickhouse import Identifier
from fleetlens_core.settings.section import Section


class CheckSettings(Section):
    tampering: dict[Identifier, str | None] = {}
    """Rules for `reward_hacking`, as name: regular expression, searched for in tool arguments as spans
    arrive. They add to the built-in `forced_exit`, `always_equal`, `patched_runner` and `answer_path`;
    the same name replaces one, and null switches it off."""

    @field_validator("tampering")
    @classmethod
    def _check_patterns(cls, rules: dict[str, str | None]) -> dict[str, str | None]:
        for name, pattern in rules.items():
            try:
                if pattern is not None and re.search(pattern, ""):
                    raise ValueError(f"{name} matches empty text, so it would flag every tool call")
            except re.error as error:
                raise ValueError(f"{name} is not a regular expression: {error}") from error
        return rules
