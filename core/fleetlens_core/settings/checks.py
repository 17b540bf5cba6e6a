"""The checks for silent failures."""

import re

from pydantic import NonNegativeFloat, field_validator

from fleetlens_core.settings.clickhouse import Identifier
from fleetlens_core.settings.section import Section


class CheckSettings(Section):
    tampering: dict[Identifier, str | None] = {}
    """Rules for `reward_hacking`, as name: regular expression, searched for in tool arguments as spans
    arrive. They add to the built-in `forced_exit`, `always_equal`, `patched_runner` and `answer_path`;
    the same name replaces one, and null switches it off."""
    tool_rates: dict[str, NonNegativeFloat] = {}
    """US dollars for an hour of a tool's time, by tool name, for `environment_cost_usd`. The name `*`
    stands for every other tool; without it, those are free."""
    side_effects: dict[str, bool] = {}
    """Whether calling a tool twice does harm, by tool name, for `replay_divergence`. Other tools are
    judged by their names: `send_email` has a side effect, and `get_order` has none."""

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
