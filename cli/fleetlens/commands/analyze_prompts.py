"""The part of the report of `fleetlens analyze` that is about prompts."""

from typing import Any

from fleetlens.terminal import out, print_indented
from fleetlens_analytics.variants.changes import prompt_change
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.prompt import PROMPT_CHANGE, diff_lines
from fleetlens_core.queries.prompts import all_variants
from fleetlens_core.store import Store

_MAX_OTHER_CHANGES = 5
_STYLES = {"-": "red", "+": "green"}


def print_prompt_changes(store: Store, findings: list[Finding]) -> None:
    """Print the changes that findings name, and then a few others, so that their ids can be compared."""
    named = (each.evidence[PROMPT_CHANGE] for each in findings if PROMPT_CHANGE in each.evidence)
    changes = {change["variant"]: change for change in named}
    others = [
        (known, previous, variant)
        for known in all_variants(store)
        for variant in known.variants
        if variant.id not in changes and (previous := known.variant(variant.previous))
    ]
    shown = [
        *changes.values(),
        *(prompt_change(*each, with_text=True) for each in others[:_MAX_OTHER_CHANGES]),
    ]
    if shown:
        out.print("\nPrompt changes", style="bold")
    for change in shown:
        print_prompt_change(change, "" if change["variant"] in changes else " (no finding)")
    if len(others) > _MAX_OTHER_CHANGES:
        _print(f"and {len(others) - _MAX_OTHER_CHANGES:,} more with no finding", 2)


def print_prompt_change(change: dict[str, Any], remark: str = "") -> None:
    _print(f"{change['agent']}: prompt_variant {change['previous']} to {change['variant']}{remark}", 2)
    for line in diff_lines({PROMPT_CHANGE: change}) or ["Content is not stored, so there is no diff."]:
        _print(line, 4)


def _print(text: str, indent: int) -> None:
    print_indented(text, indent, _STYLES.get(text[0], ""))
