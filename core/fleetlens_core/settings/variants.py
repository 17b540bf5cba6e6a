"""Settings for prompt variants."""

from fleetlens_core.settings.section import Section


class VariantSettings(Section):
    pass
