"""The checks for silent failures."""

from fleetlens_core.settings.section import Section


class CheckSettings(Section):
    pass
