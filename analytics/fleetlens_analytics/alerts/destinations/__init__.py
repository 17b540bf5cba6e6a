"""The types of alert destination, one in each file.

To add a type:

1. Add its name to `DestinationType` in `fleetlens_core/settings/alerts.py`.
2. Add a file here with a subclass of `base.Destination`. `pagerduty.py` is a short example.
3. Register the class in `_CLASSES` below.

Routing, rate limits, retries, silences and `fleetlens alerts test` then work for the new type.
"""

from fleetlens_analytics.alerts.destinations import alertmanager, base, pagerduty, slack, webhook
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.alerts import DestinationSettings, DestinationType

_CLASSES: dict[DestinationType, type[base.Destination]] = {
    DestinationType.WEBHOOK: webhook.Webhook,
    DestinationType.SLACK: slack.Slack,
    DestinationType.PAGERDUTY: pagerduty.PagerDuty,
    DestinationType.ALERTMANAGER: alertmanager.Alertmanager,
}


def open_destination(name: str, settings: DestinationSettings) -> base.Destination:
    """Read the destination's secrets and return it. Raises `FleetlensError` if its settings are unusable."""
    try:
        return _CLASSES[settings.type](settings)
    except FleetlensError as error:
        raise FleetlensError(f"alerts.destinations: {name}: {error}.") from None
