"""GitHub Copilot, on the command line and in VS Code. Its spans follow the GenAI conventions.

`github.copilot.cost` is not read, because it is not in dollars. The log events only repeat the spans.
"""

from fleetlens_core.conventions.convention import CodingAgent, Convention

CONVENTION = Convention(
    name="copilot",
    coding_agent=CodingAgent(scopes=("github.copilot", "copilot-chat")),
    kinds={},
    facts={},
)
