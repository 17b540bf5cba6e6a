# TEMP-ALIAS
from fleetlens_core.settings.analytics import ContextSettings as ContextSettings
