"""Choosing stored runs by dimension and time, for comparisons and queries."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS
from fleetlens_core.settings import Settings

LATEST = 2**63 - 1
OWN_COLUMN = ("agent", "service", "model")
"""Dimensions that are far cheaper to read from their columns than from the map that also holds them."""


class Answer(BaseModel):
    """Served as it is by the API, where a field's docstring is its description."""

    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


def check_dimensions(names: Iterable[str], settings: Settings) -> None:
    known = sorted({*BUILT_IN_DIMENSIONS, *settings.dimensions})
    for name in names:
        if name not in known:
            raise FleetlensError(f"{name[:60]!r} is not a dimension. There are: {', '.join(known)}.")


def parse_cohort(pairs: Iterable[str]) -> dict[str, str]:
    """From `DIMENSION=VALUE` texts, all of which a run has to match."""
    cohort: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise FleetlensError(f"{pair[:80]!r} is not DIMENSION=VALUE, such as prompt_version=v2.")
        if cohort.setdefault(name, value) != value:
            raise FleetlensError(f"No run has two values of {name[:60]}; give one.")
    return cohort


def dimension(name: str, label: str, values: dict[str, Any]) -> str:
    """SQL for a run's value of a dimension. Its parameter, named `label`, is added to `values`."""
    if name in OWN_COLUMN:
        return name
    values[label] = name
    return f"dimensions[{{{label}:String}}]"


def matching(cohort: Mapping[str, str], label: str, values: dict[str, Any]) -> str:
    """A condition on `runs`. Its parameters, named after `label`, are added to `values`."""
    conditions = ["1"]
    for place, (name, value) in enumerate(cohort.items()):
        values[f"{label}_value{place}"] = value
        stored = dimension(name, f"{label}_name{place}", values)
        conditions.append(f"{stored} = {{{label}_value{place}:String}}")
    return f"({' AND '.join(conditions)})"


def closed_between(since: int, until: int, values: dict[str, Any]) -> str:
    """A condition for closed runs that started in this time."""
    # A run reaches the store after it starts, give or take a sender's clock. That spares old partitions.
    values.update(since=since, until=until, first_hour=max(since - DAY, 0) // HOUR)
    return (
        "state != 'open' AND hour >= {first_hour:UInt32}"
        " AND started_at >= {since:Int64} AND started_at < {until:Int64}"
    )


def scan_limits(settings: Settings) -> dict[str, int]:
    """For a statement that groups many runs. Groups go to disk well before they would pass the limit."""
    return settings.queries.limits() | {"max_bytes_before_external_group_by": settings.queries.memory // 2}
