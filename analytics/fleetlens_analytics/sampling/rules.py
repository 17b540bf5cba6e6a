"""Matches a trace against the user's keep and drop rules, from the setting `sampling.rules`."""

from collections.abc import Collection, Mapping, Sequence

from fleetlens_core.clock import SECOND
from fleetlens_core.model.run import Run
from fleetlens_core.settings.sampling import RULE_FIELDS, Bounds, Condition, Rule, Scalar

Attributes = Mapping[str, Collection[str]]
"""The values that each attribute has in the spans of one trace."""


def first_matching_rule(rules: Sequence[Rule], run: Run, attributes: Attributes) -> Rule | None:
    return next((rule for rule in rules if _matches(rule, run, attributes)), None)


def _matches(rule: Rule, run: Run, attributes: Attributes) -> bool:
    if not all(_holds(condition, _field_values(run, field)) for field, condition in rule.when.items()):
        return False
    return all(_holds(condition, attributes.get(key, ())) for key, condition in rule.attributes.items())


def _field_values(run: Run, field: str) -> Sequence[Scalar]:
    """Return the field's values. If the run lacks the field there are none, so no condition on it holds."""
    value: Scalar | None
    if field == "finding":
        return run.finding_kinds
    if field == "seconds":
        value = (run.ended_at - run.started_at) / SECOND
    elif field == "llm_calls":
        value = run.known_llm_calls
    elif field.startswith("score:"):
        value = run.scores.get(field.removeprefix("score:"))
    else:
        value = getattr(run, field) if field in RULE_FIELDS else run.dimensions.get(field)
    return () if value is None else (value,)


def _holds(condition: Condition, values: Collection[Scalar]) -> bool:
    """Return True if at least one of the values meets the condition."""
    if isinstance(condition, Bounds):
        numbers = [number for value in values if (number := _number(value)) is not None]
        above, below = condition.above, condition.below
        return any((above is None or n > above) and (below is None or n < below) for n in numbers)
    options = condition if isinstance(condition, list) else [condition]
    return any(_equal(option, value) for option in options for value in values)


def _equal(wanted: Scalar, value: Scalar) -> bool:
    # Attributes and dimensions are text, while YAML reads `404` and `true` as a number and a boolean.
    if isinstance(wanted, bool):
        return str(value).lower() == str(wanted).lower()
    return wanted == (str(value) if isinstance(wanted, str) else _number(value))


def _number(value: Scalar) -> float | None:
    try:
        return float(value)
    except ValueError:
        return None
