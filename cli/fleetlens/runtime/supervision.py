from fleetlens.runtime.runner import Supervisor as Supervisor  # TEMP-ALIAS
