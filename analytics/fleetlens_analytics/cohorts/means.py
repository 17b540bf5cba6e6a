# TEMP-ALIAS
from fleetlens_analytics.cohorts.query import Mean as Mean
from fleetlens_analytics.cohorts.query import Means as Means
from fleetlens_analytics.cohorts.query import StepMean as StepMean
from fleetlens_analytics.cohorts.query import query_means as query_means
