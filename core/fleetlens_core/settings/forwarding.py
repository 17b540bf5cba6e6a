"""Where kept traces are sent on to."""

from fleetlens_core.settings.section import Section


class ForwardingSettings(Section):
    pass
