"""What is removed from spans before they are stored."""

from fleetlens_core.settings.section import Section


class RedactionSettings(Section):
    pass
