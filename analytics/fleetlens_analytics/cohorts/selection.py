"""Parses and checks the cohorts that users ask about, and holds the base class of the answers."""

from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict

from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS
from fleetlens_core.settings import Settings


class Answer(BaseModel):
    """A result that the API serves unchanged. Each field's docstring is its OpenAPI description."""

    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


def check_dimensions(names: Iterable[str], settings: Settings) -> None:
    known = sorted({*BUILT_IN_DIMENSIONS, *settings.dimensions})
    for name in names:
        if name not in known:
            raise FleetlensError(f"{name[:60]!r} is not a dimension. Use one of: {', '.join(known)}.")


def parse_cohort(pairs: Iterable[str]) -> dict[str, str]:
    """Parse `DIMENSION=VALUE` texts. A run is in the cohort if it matches all of them."""
    cohort: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise FleetlensError(f"{pair[:80]!r} is not DIMENSION=VALUE, such as prompt_version=v2.")
        if cohort.setdefault(name, value) != value:
            raise FleetlensError(f"No run has two values of {name[:60]}. Give only one.")
    return cohort
