# TEMP-ALIAS
from fleetlens_core.settings.clickhouse import QuerySettings as QuerySettings
