"""Finds how prompts differ from a template, and makes the template of an edited prompt."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate

from fleetlens_analytics.variants.first_template import ALTERNATIVE_CHARS
from fleetlens_analytics.variants.samples import SHARED_SESSIONS, Edit, Sample
from fleetlens_analytics.variants.templates import gaps, learn, placeholder_values, tokens, wording_length
from fleetlens_core.model.prompt import PLACEHOLDER

_MAX_TEXTS_TO_LEARN = 24
_MAX_KNOWN_VALUES = 100
_MAX_SESSIONS_OF_PERSON = 15
_SESSIONS_TO_COMPARE = 30
_NAME = re.compile(r"[A-ZÀ-Þ][\w.'&-]*(?: [A-ZÀ-Þ][\w.'&-]*){0,3}")


def texts_of(group: Sequence[Sample]) -> list[str]:
    return [each.text for each in group[:_MAX_TEXTS_TO_LEARN]]


def difference(template: str, text: str) -> tuple[frozenset[int], Edit | None]:
    """Return the numbers of the template's sentences that the text changes, and the edit if it is clear."""
    old, new = tokens(template), tokens(text)
    sentence_at = [0, *accumulate(token in ("\n", ".", "。") for token in old)]
    places, edits, clear = set(), [], True
    for (start, new_start), (end, new_end) in gaps([old, new]):
        removed = "".join(old[start:end])
        if removed.strip(" ") != PLACEHOLDER:
            places.add(sentence_at[start])
            edits.append((start, end, "".join(new[new_start:new_end])))
            clear &= PLACEHOLDER not in removed
    return frozenset(places), tuple(edits) if edits and clear else None


def edited(template: str, group: Sequence[Sample], earlier: Sequence[Sample]) -> str:
    """Return the group's template. A placeholder stays, even if these few samples agree on its value."""
    texts, edits = texts_of(group), {each.edit for each in group}
    if len(edits) == 1 and (edit := edits.pop()):
        parts = tokens(template)
        for start, end, text in reversed(edit):
            parts[start:end] = [text]
        new = "".join(parts)
    else:
        new = _with_old_placeholders(template, learn(texts), earlier)
    return learn([new, *texts]) if any(placeholder_values(new, each) is None for each in texts) else new


def _with_old_placeholders(old: str, new: str, earlier: Sequence[Sample]) -> str:
    """Put a placeholder back where `new` has only a value for it, or a known value beside an edit."""
    before, after = tokens(old), tokens(new)
    seen = Counter(value.strip() for each in earlier for value in placeholder_values(old, each.text) or ())
    values = [value for value, count in seen.most_common(_MAX_KNOWN_VALUES) if value and count > 1]
    parts = []
    for kind, start, end, new_start, new_end in SequenceMatcher(None, before, after).get_opcodes():
        removed, added = "".join(before[start:end]), "".join(after[new_start:new_end])
        if removed.strip(" ") == PLACEHOLDER and PLACEHOLDER not in added:
            added = removed
        elif kind != "equal" and PLACEHOLDER in before[max(start - 1, 0) : end + 1]:
            for value in sorted(values, key=len, reverse=True):
                added = (
                    added
                    if value in removed
                    else re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", PLACEHOLDER, added)
                )
        parts.append(added)
    return re.sub(f"{PLACEHOLDER}+", PLACEHOLDER, "".join(parts))


def differences(one: str, other: str) -> list[tuple[str, str]]:
    """Return the two texts of each place in which two templates differ."""
    first, second = tokens(one), tokens(other)
    return [
        ("".join(first[start:end]).strip(), "".join(second[other_start:other_end]).strip())
        for (start, other_start), (end, other_end) in gaps([first, second])
    ]


def differs_in_words(one: str, other: str) -> bool:
    return any(char.isalnum() for sides in differences(one, other) for char in "".join(sides))


def differs_by_a_name(one: str, other: str) -> bool:
    return all(_NAME.fullmatch(side) for sides in differences(one, other) for side in sides)


def is_reworded(one: str, other: str) -> bool:
    """Return True if constant text is replaced by other constant text, too long for a placeholder."""
    pairs = [sides for sides in differences(one, other) if PLACEHOLDER not in "".join(sides)]
    return sum(min(map(wording_length, sides)) for sides in pairs) >= ALTERNATIVE_CHARS


def is_one_person(old: str, new: str, group: Sequence[Sample], earlier: Sequence[Sample]) -> bool:
    """Return True if a few sessions agree on a placeholder, such as a name, in which others mostly differ."""
    if len(group) > _MAX_SESSIONS_OF_PERSON or old.count(PLACEHOLDER) != new.count(PLACEHOLDER):
        return False
    others = [each for each in earlier if each not in group][-_SESSIONS_TO_COMPARE:]
    return any(
        len(set(own)) == 1 and len(set(usual)) > max(len(usual) / 2, SHARED_SESSIONS)
        for own, usual in zip(
            _values_by_placeholder(new, group), _values_by_placeholder(old, others), strict=False
        )
    )


def _values_by_placeholder(template: str, samples: Sequence[Sample]) -> list[tuple[str, ...]]:
    return list(
        zip(*filter(None, (placeholder_values(template, each.text) for each in samples)), strict=True)
    )
