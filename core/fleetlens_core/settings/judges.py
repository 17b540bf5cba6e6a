"""Settings for judges."""

from fleetlens_core.settings.section import Section


class JudgeSettings(Section):
    pass
