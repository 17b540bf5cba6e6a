"""Parameters as a form sends them: a field that is left blank arrives empty."""

from typing import Annotated

from fastapi import Depends, Query

from fleetlens_api.dependencies import SettingsDep
from fleetlens_api.parameters import dimension_values
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS
from fleetlens_core.settings import Settings

Field = Annotated[str, Query(max_length=1000)]

_MOST_CONDITIONS = 8


def dimension_names(settings: Settings) -> list[str]:
    return sorted({*BUILT_IN_DIMENSIONS, *settings.dimensions})


async def _where(
    settings: SettingsDep,
    where: Annotated[tuple[Field, ...], Query()] = (),
    name: Field = "",
    value: Annotated[str, Query(max_length=900)] = "",
) -> list[str]:
    """The `DIMENSION=VALUE` conditions in the address, and the one that the form adds."""
    added = [f"{name}={value.strip()}"] if name and value.strip() else []
    conditions = list(dict.fromkeys(filter(None, [*where, *added])))
    if len(conditions) > _MOST_CONDITIONS or not all("=" in each for each in conditions):
        raise FleetlensError(f"where: give up to {_MOST_CONDITIONS} conditions, each as DIMENSION=VALUE.")
    dimension_values(conditions, settings)
    return conditions


WhereDep = Annotated[list[str], Depends(_where)]
