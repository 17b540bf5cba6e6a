"""Removes the templates whose text only erased traces had.

Every prompt that fits a template has all of its text. So a template reveals nothing about an erased trace
while one other trace fits it. Each template names such a trace, its *witness*.
"""

from collections.abc import Mapping

from fleetlens_analytics.variants.catalogue import roles_number
from fleetlens_analytics.variants.learner import Learner
from fleetlens_core.model.prompt import AgentVariants, Template
from fleetlens_core.queries.prompts import erased_among
from fleetlens_core.queries.summaries.prompt_runs import latest_with_roles
from fleetlens_core.store import Store


def forget_erased(store: Store, learners: Mapping[str, Learner]) -> set[str]:
    """Make the learners forget the erased traces. Return the agents that had any."""
    erased = erased_among(store, {each for learner in learners.values() for each in learner.trace_ids()})
    agents = set()
    for agent, learner in learners.items():
        if own := erased & learner.trace_ids():
            agents.add(agent)
            doubtful = learner.erase(own)
            for template in doubtful:
                template.witness = _stored_witness(store, learner.catalogue.known, template)
            learner.remove([each for each in doubtful if not each.witness])
    return agents


def _stored_witness(store: Store, known: AgentVariants, template: Template) -> str:
    """Find a run that used the template alone, or that used all the templates of one of its variants."""
    found = (
        latest_with_roles(store, known.agent, variant.id, roles)
        for variant in known.variants
        if template.id in variant.templates
        for roles in {roles_number([template]), roles_number(known.templates_of(variant))}
    )
    return next(filter(None, found), "")
