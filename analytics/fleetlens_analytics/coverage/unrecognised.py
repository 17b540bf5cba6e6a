"""Finds the services that send spans, of which none is recognised as a model call, a tool or an agent."""

from dataclasses import dataclass

from fleetlens_core.queries.summaries.coverage import Period, services_outside_runs
from fleetlens_core.store import Store, Values


@dataclass(frozen=True, kw_only=True)
class UnrecognisedService:
    service: str
    traces: int
    example: str
    """A trace id."""
    problem: str = "No span of this service is recognised as a model call, a tool or an agent."
    fix: str = (
        "If it runs an agent, instrument the model's client, or map your own spans with the setting"
        " attributes.kinds. Its log events are read only if it is a coding agent that Fleetlens knows."
        " If it runs no agent, there is nothing to fix."
    )


def unrecognised_services(store: Store, period: Period, limits: Values = None) -> list[UnrecognisedService]:
    """A service with a span in any run is left out. It is a database or a web server that an agent uses."""
    return [
        UnrecognisedService(service=service, traces=traces, example=example)
        for service, traces, example in services_outside_runs(store, period, limits)
    ]
