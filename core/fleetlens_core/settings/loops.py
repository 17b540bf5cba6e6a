"""When repetition is a loop."""

from fleetlens_core.settings.section import Section


class LoopSettings(Section):
    pass
