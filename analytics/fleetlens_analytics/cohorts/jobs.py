# TEMP-ALIAS
from fleetlens_analytics.cohorts.scan.job import CohortScan as CohortScan
