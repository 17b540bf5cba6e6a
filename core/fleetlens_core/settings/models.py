# TEMP-ALIAS
from fleetlens_core.settings.analytics import ModelSettings as ModelSettings
