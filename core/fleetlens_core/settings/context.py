"""When a thread is at risk of filling its window."""

from fleetlens_core.settings.section import Section


class ContextSettings(Section):
    pass
