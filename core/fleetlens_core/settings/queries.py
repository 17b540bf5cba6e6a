"""Bounds on the API's queries."""

from fleetlens_core.settings.section import Section


class QuerySettings(Section):
    pass
