"""The destinations that the settings name."""

from fleetlens_analytics.alerts.alertmanager import Alertmanager
from fleetlens_analytics.alerts.destination import Destination
from fleetlens_analytics.alerts.pagerduty import PagerDuty
from fleetlens_analytics.alerts.slack import Slack
from fleetlens_analytics.alerts.webhook import Webhook
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.alerts import DestinationSettings, DestinationType

_TYPES: dict[DestinationType, type[Destination]] = {
    DestinationType.WEBHOOK: Webhook,
    DestinationType.SLACK: Slack,
    DestinationType.PAGERDUTY: PagerDuty,
    DestinationType.ALERTMANAGER: Alertmanager,
}


def open_destination(name: str, settings: DestinationSettings) -> Destination:
    try:
        return _TYPES[settings.type](settings)
    except FleetlensError as error:
        raise FleetlensError(f"alerts.destinations: {name}: {error}.") from None
