"""What the receivers accept, and the spool behind them."""

from fleetlens_core.settings.section import Section


class LimitSettings(Section):
    pass


class SpoolSettings(Section):
    pass
