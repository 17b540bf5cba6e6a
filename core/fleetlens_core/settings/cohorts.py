# TEMP-ALIAS
from fleetlens_core.settings.analytics import CohortSettings as CohortSettings
