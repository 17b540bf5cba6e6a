"""The attributes of Acme Agents, an invented framework. Use this file as a template for a new convention.

1. Copy it into `core/fleetlens_core/conventions/`, under the vendor's name.
2. Add that name to `_MODULES` in `registry.py`, in the same folder.

Runs, detectors, redaction, the run page and alert excerpts then all understand the new attributes.
`convention.py` lists every fact. Map only the ones that the vendor sends.
"""

from fleetlens_core.conventions.convention import Convention, Fact, JsonField
from fleetlens_core.model.step import StepKind

CONVENTION = Convention(
    name="acme",
    kinds={
        "acme.span.type": {
            "model": StepKind.LLM,
            "action": StepKind.TOOL,
            "agent": StepKind.AGENT,
            "*": StepKind.CHAIN,
        }
    },
    facts={
        Fact.AGENT: ("acme.agent",),
        Fact.MODEL: ("acme.model.requested",),
        Fact.RESPONSE_MODEL: ("acme.model.used",),
        Fact.INPUT_TOKENS: ("acme.tokens.in",),
        Fact.OUTPUT_TOKENS: ("acme.tokens.out",),
        Fact.INPUT: ("acme.prompt",),
        Fact.OUTPUT: ("acme.reply",),
        Fact.TOOL: ("acme.action.name",),
        Fact.ARGUMENTS: (JsonField("acme.action.call", "$.parameters"),),
        Fact.RESULT: ("acme.action.outcome",),
    },
    labels={"prompt_version": ("acme.prompt_revision",)},
    safe_attributes=("acme.cost.*",),
)
