# TEMP-ALIAS
from fleetlens_core.settings.analytics import LoopSettings as LoopSettings
