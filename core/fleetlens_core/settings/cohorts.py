"""The cohort scan."""

from fleetlens_core.settings.section import Section


class CohortSettings(Section):
    pass
