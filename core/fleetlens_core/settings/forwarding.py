# TEMP-ALIAS
from fleetlens_core.settings.sampling import ForwardingDestination as ForwardingDestination
