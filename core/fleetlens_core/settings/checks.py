# TEMP-ALIAS
from fleetlens_core.settings.analytics import CheckSettings as CheckSettings
