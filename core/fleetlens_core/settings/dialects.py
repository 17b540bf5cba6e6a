from fleetlens_core.settings.attributes import ScoreSettings as ScoreSettings  # TEMP-ALIAS
