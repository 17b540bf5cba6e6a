"""Qwen Code's log events. They are Gemini CLI's, under another name."""

from dataclasses import replace

from fleetlens_core.conventions import gemini_cli
from fleetlens_core.conventions.convention import Fact

_GEMINI = gemini_cli.CONVENTION

CONVENTION = replace(
    _GEMINI,
    name="qwen_code",
    coding_agent=gemini_cli.coding_agent(events="qwen-code.", scope="qwen-code"),
    # Whether the output count has the thinking depends on the model's provider. The total tells.
    facts={
        **_GEMINI.facts,
        Fact.UNCOUNTED_REASONING_TOKENS: (),
        Fact.REASONING_TOKENS: _GEMINI.facts[Fact.UNCOUNTED_REASONING_TOKENS],
        Fact.TOTAL_TOKENS: ("total_token_count",),
    },
)
