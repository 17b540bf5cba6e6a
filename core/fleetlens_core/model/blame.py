"""Whether a run was failed by its model or by its environment, and the parts of the environment it used."""

from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.owners import Owners

DETAILS = "environment"
"""The key of a run's `Blame` in its `details`."""

NODE, TOOL, PROVIDER, AGENT = "node", "tool", "provider", "agent"


class Cause(StrEnum):
    MODEL = "model"
    TOOL = "tool"
    """A tool raised an error that is no outage. The fault may be in the tool, or in the model's arguments."""
    ENVIRONMENT = "environment"
    UNKNOWN = "unknown"


class Suspect(NamedTuple):
    """A node, a tool or a provider that may be failing runs.

    A suspect of the kind `AGENT` stands for everything else that the agent's runs depend on.
    """

    kind: str
    name: str


_suspect = lru_cache(maxsize=4096)(Suspect)  # looking one up is several times quicker than making it


class BlockingError(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """An error from the environment that the run did not recover from."""

    error: str
    tool: str = ""
    provider: str = ""

    def suspect(self) -> Suspect | None:
        """Return the tool or provider that gave the error, if it is known."""
        if self.tool:
            return Suspect(TOOL, self.tool)
        return Suspect(PROVIDER, self.provider) if self.provider else None


class Blame(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """The tools and providers that a run used and, if it failed, the cause."""

    tools: list[str] = []
    providers: list[str] = []
    blocked_by: BlockingError | None = msgspec.field(default=None, name="blow")
    """Also set on a run that is not known to have failed, because its score may come later or never."""
    cause: Cause | None = None
    reason: str = ""


class EnvironmentRun(Row, kw_only=True, gc=False):
    """A closed run, reduced to the parts of the environment that it used and whether they failed it."""

    json_fields = ("blame",)

    trace_id: str
    agent: str
    node: str = ""
    session_id: str = ""
    at: int
    """The run's end time."""
    blame: Blame = msgspec.field(default_factory=Blame)
    failure_dimensions: dict[str, str] = {}
    """The run's dimensions if the environment failed it. Otherwise empty, to save memory."""
    owners: Owners = {}

    def outcomes(self) -> dict[Suspect, bool]:
        """Return each suspect that the run used, with True if that suspect may have failed the run."""
        error = self.blame.blocked_by
        outcomes = {_suspect(NODE, self.node): error is not None} if self.node else {}
        for tool in self.blame.tools:
            outcomes[_suspect(TOOL, tool)] = False
        for provider in self.blame.providers:
            outcomes[_suspect(PROVIDER, provider)] = False
        if error and (blamed := error.suspect()):
            outcomes[blamed] = True
        outcomes[_suspect(AGENT, self.agent)] = error is not None
        return outcomes
