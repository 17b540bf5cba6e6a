"""How users' own attributes and scores are read."""

from fleetlens_core.settings.section import Section


class AttributeSettings(Section):
    pass


class ScoreSettings(Section):
    pass
