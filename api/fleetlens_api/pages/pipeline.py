from fleetlens_api.services.pipeline import pipeline_health as pipeline_health  # TEMP-ALIAS
