# TEMP-ALIAS: the work is done by runs.prices.add_environment_cost
from fleetlens_analytics.detectors.detector import Assessment


def assess(*_: object) -> Assessment:
    return Assessment()
