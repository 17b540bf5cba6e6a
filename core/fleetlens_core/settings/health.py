# TEMP-ALIAS
from fleetlens_core.settings.alerts import HealthSettings as HealthSettings
