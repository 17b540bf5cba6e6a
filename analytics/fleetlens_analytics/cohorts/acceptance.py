# TEMP-ALIAS
from fleetlens_core.queries.acceptances import accepted_among as accepted_among
from fleetlens_core.queries.acceptances import request_acceptance as request_acceptance

ACCEPTANCES = "acceptances"
