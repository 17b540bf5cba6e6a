"""Incidents and where they are sent."""

from fleetlens_core.settings.section import Section


class AlertSettings(Section):
    pass
