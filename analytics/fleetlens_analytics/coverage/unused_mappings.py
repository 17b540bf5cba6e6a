"""Finds the attributes that the settings name and that no span has. Such a setting does nothing."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fleetlens_core.conventions.metadata import full_names
from fleetlens_core.conventions.registry import CONVENTIONS, attributes_without_content
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS
from fleetlens_core.queries.span_attributes import attribute_names
from fleetlens_core.queries.summaries.coverage import Period, dimensions_in_use
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values


@dataclass(frozen=True, kw_only=True)
class UnusedMapping:
    setting: str
    attribute: str
    problem: str
    fix: str


def unused_mappings(
    store: Store, settings: Settings, period: Period, limits: Values = None
) -> list[UnusedMapping]:
    mappings = dict(_mappings(settings))
    if not mappings:
        return []
    names = attribute_names(store, period.since, period.until, limits)
    dimensions = dimensions_in_use(store, period, limits) if settings.dimensions else set()
    found = []
    for setting, attribute in mappings.items():
        dimension = setting.removeprefix("dimensions.") if setting.startswith("dimensions.") else ""
        # Summaries cover every run, but a built-in dimension may have its value from another attribute.
        if dimension in dimensions and dimension not in BUILT_IN_DIMENSIONS:
            continue
        if dimension and dimensions and dimension not in dimensions:
            problem = f"No run has a value for {setting}, which reads {attribute}."
        elif names and not _is_among(attribute, names) and _would_be_stored(attribute, settings):
            problem = f"No recent span has the attribute {attribute}, which {setting} names."
        else:
            continue
        fix = (
            "Open a run to see its spans' attributes, and correct the setting. It applies only to new spans."
        )
        found.append(UnusedMapping(setting=setting, attribute=attribute, problem=problem, fix=fix))
    return found


def _mappings(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield each setting that names an attribute, with that attribute."""
    yield from ((f"dimensions.{name}", attribute) for name, attribute in settings.dimensions.items())
    yield from ((f"attributes.kinds.{attribute}", attribute) for attribute in settings.attributes.kinds)
    yield from (
        (f"attributes.{name}", value) for name, value in settings.attributes if isinstance(value, str)
    )
    for name, score in settings.scores.items():
        if score.attribute:
            yield f"scores.{name}.attribute", score.attribute


def _is_among(attribute: str, names: Set[str]) -> bool:
    """A setting may give a path into a JSON attribute, or the start of several attributes' names."""
    return any(
        f"{meant}.".startswith(f"{name}.") or name.startswith(f"{meant}.")
        for meant in full_names(attribute, CONVENTIONS)
        for name in names
    )


def _would_be_stored(attribute: str, settings: Settings) -> bool:
    """An attribute that redaction removes is read first, so its absence from stored spans says nothing."""
    redaction = settings.redaction
    kept = [*attributes_without_content(settings), *redaction.keep_attributes]
    return redaction.store_content or any(fnmatchcase(attribute, pattern) for pattern in kept)
