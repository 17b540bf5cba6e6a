# TEMP-ALIAS
from fleetlens_analytics.detectors.context.session_linker import SessionLinker

ContextLearner = SessionLinker
