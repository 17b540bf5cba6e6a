"""Says how one variant's prompts differ from another's, and adds that to a finding."""

from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import cache, partial
from typing import Any

from fleetlens_analytics.variants.templates import shared_length
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.prompt import (
    PROMPT_CHANGE,
    SENTENCE_BREAK,
    AgentVariants,
    Template,
    Variant,
    readable,
)
from fleetlens_core.queries.prompts import variants_of_agent
from fleetlens_core.store import Store

_MAX_EDITS = 10
_MAX_EDIT_CHARS = 1000
_CONTEXT_CHARS = 100


def add_prompt_change(store: Store, finding: Finding, *, with_text: bool) -> None:
    """Complete the evidence that the scan began, and the summary. Bring an earlier diff up to date.

    The summary reaches alert destinations, so it gets counts and none of the prompt's text.
    """
    begun = finding.evidence.get(PROMPT_CHANGE)
    if not begun:
        return
    known = variants_of_agent(store, begun["agent"])
    if "edits" in begun:
        finding.evidence[PROMPT_CHANGE] = _with_current_text(known, begun, with_text=with_text)
        return
    new = known and known.variant(begun["variant"])
    # An agent may have several variants in use. The one that was edited shows the change best.
    earlier = begun["earlier"] if new and new.previous not in begun["earlier"] else []
    old = known and new and known.variant(earlier[0] if earlier else new.previous)
    if not (known and new and old) or _is_hashed(known, old) != _is_hashed(known, new):
        del finding.evidence[PROMPT_CHANGE]
        return
    change = finding.evidence[PROMPT_CHANGE] = prompt_change(known, old, new, with_text=with_text)
    counts = [(change[f"sentences_{verb}"], verb) for verb in ("removed", "added")]
    size = " and ".join(f"{n} sentence{'s' * (n != 1)} {verb}" for n, verb in counts if n)
    if counts[0][0] == counts[1][0]:
        size = f"{counts[0][0]} sentence{'s' * (counts[0][0] != 1)} changed"
    finding.summary += f" These runs have a changed prompt, with {size}."


def with_outdated_text(store: Store, findings: Iterable[Finding], *, with_text: bool) -> set[str]:
    """Return the ids of the findings whose diff is no longer what the templates give."""
    known = cache(partial(variants_of_agent, store))
    changes = ((each.id, each.evidence[PROMPT_CHANGE]) for each in findings)
    return {
        finding_id
        for finding_id, change in changes
        if change != _with_current_text(known(change["agent"]), change, with_text=with_text)
    }


def _with_current_text(
    known: AgentVariants | None, change: dict[str, Any], *, with_text: bool
) -> dict[str, Any]:
    if known and (old := known.variant(change["previous"])) and (new := known.variant(change["variant"])):
        return prompt_change(known, old, new, with_text=with_text)
    return change | {"edits": None, "more_edits": 0}


def _is_hashed(known: AgentVariants, variant: Variant) -> bool:
    """Hashes cannot be compared with text, so nothing shows that the prompt changed between the two."""
    return any(readable(each) is None for each in known.templates_of(variant))


def prompt_change(known: AgentVariants, old: Variant, new: Variant, *, with_text: bool) -> dict[str, Any]:
    """Return the changed sentences. `edits` is None if their text was not stored, or may not be shown."""
    pairs = _changed_templates(known.templates_of(old), known.templates_of(new))
    with_text = with_text and all(readable(each) is not None for pair in pairs for each in pair if each)
    blocks = []
    for pair in pairs:
        before, after = (_sentences(each) for each in pair)
        opcodes = SequenceMatcher(None, before, after).get_opcodes()
        blocks += [(before[a:b], after[c:d]) for kind, a, b, c, d in opcodes if kind != "equal"]
    return {
        "agent": known.agent,
        "variant": new.id,
        "previous": old.id,
        "sentences_removed": sum(len(removed) for removed, _ in blocks),
        "sentences_added": sum(len(added) for _, added in blocks),
        "edits": [_edit(*map("\n".join, block)) for block in blocks[:_MAX_EDITS]] if with_text else None,
        "more_edits": max(len(blocks) - _MAX_EDITS, 0) if with_text else 0,
    }


def _changed_templates(old: list[Template], new: list[Template]) -> list[tuple[Template | None, Template]]:
    """Pair each new template with its role's old one. A prompt that was rewritten replaces a missing role."""
    by_role, roles = {each.role: each for each in old}, {each.role for each in new}
    gone = (each for each in old if each.role not in roles)
    pairs = [(by_role.get(each.role) or next(gone, None), each) for each in new if each not in old]
    # An optional prompt that the old variant never used, unless it is all that changed.
    return [(before, after) for before, after in pairs if before or after.is_change] or pairs


def _sentences(template: Template | None) -> list[str]:
    text = (readable(template) or template.text) if template else ""
    return [each for each in SENTENCE_BREAK.split(text) if each]


def _edit(removed: str, added: str) -> dict[str, str]:
    """Shorten a long edit, starting just before the first difference."""
    is_long = max(len(removed), len(added)) > _MAX_EDIT_CHARS
    start = max(shared_length([removed, added]) - _CONTEXT_CHARS, 0) if is_long else 0
    end = start + _MAX_EDIT_CHARS
    return {
        side: "…" * (start > 0) + text[start:end] + "…" * (len(text) > end)
        for side, text in (("removed", removed), ("added", added))
    }
