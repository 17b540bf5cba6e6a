"""Lists an agent's prompt variants."""

from fleetlens_analytics.variants.changes import prompt_change
from fleetlens_api.models.prompts import PromptVariant, PromptVariants
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.prompt import AgentVariants, Variant, readable
from fleetlens_core.queries.prompts import agents_with_variants, variants_of_agent
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_AGENTS = 200


def list_agents(store: Store, settings: Settings) -> list[str]:
    return agents_with_variants(store, _MAX_AGENTS, settings.queries.limits())


def list_variants(store: Store, settings: Settings, agent: str) -> PromptVariants:
    known = variants_of_agent(store, agent, settings.queries.limits()) or AgentVariants(agent=agent)
    newest_first = sorted(known.variants, key=lambda each: -each.first_seen)
    items = [_model(known, each, with_text=settings.redaction.store_content) for each in newest_first]
    return PromptVariants(agent=agent, items=items, limit_reached=known.full)


def _model(known: AgentVariants, variant: Variant, *, with_text: bool) -> PromptVariant:
    texts = [text for each in known.templates_of(variant) if (text := readable(each)) is not None]
    previous = known.variant(variant.previous)
    return PromptVariant(
        id=variant.id,
        first_seen=to_datetime(variant.first_seen),
        last_seen=to_datetime(variant.last_seen),
        templates=texts if with_text and texts else None,
        previous=variant.previous or None,
        edits=prompt_change(known, previous, variant, with_text=with_text)["edits"] if previous else None,
    )
