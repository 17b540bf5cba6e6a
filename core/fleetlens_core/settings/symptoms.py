"""Settings for symptoms."""

from fleetlens_core.settings.section import Section


class SymptomSettings(Section):
    pass
