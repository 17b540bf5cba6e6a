# TEMP-ALIAS
# ruff: noqa
from fleetlens_analytics.health.repair import describe_damage
from fleetlens_core.model.health import DamagedPlace as DamagedPlace
from fleetlens_core.queries.damage import by_place, insert
from fleetlens_core.queries.damage import unrepaired as unrepaired

damaged_places, record = by_place, insert
setattr(DamagedPlace, "description", property(describe_damage))
