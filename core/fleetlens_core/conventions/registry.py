"""The list of conventions, and the look-ups that the rest of Fleetlens derives from it."""

from collections.abc import Iterable, Sequence
from importlib import import_module

from fleetlens_core.conventions.convention import ANY_OTHER_VALUE, CONTENT_FACTS, Attribute, Convention, Fact
from fleetlens_core.conventions.metadata import FACT_NAMES, LABEL_NAMES, in_metadata, named_by_user
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS, LABELS
from fleetlens_core.model.step import StepKind
from fleetlens_core.settings import Settings

# Each name is a module in this folder that defines `CONVENTION`.
# If a span states a fact in two conventions, the earlier one in this list wins.
_MODULES = (
    "logged",
    "claude_code",
    "codex",
    "gemini_cli",
    "qwen_code",
    "copilot",
    "langsmith",
    "spring_ai",
    "mastra",
    "genai",
    "mcp",
    "vercel",
    "openinference",
    "openllmetry",
    "langfuse",
    "litellm",
)

CONVENTIONS: tuple[Convention, ...] = tuple(
    import_module(f"fleetlens_core.conventions.{module}").CONVENTION for module in _MODULES
)

CODING_AGENTS = {each.name: each.coding_agent for each in CONVENTIONS if each.coding_agent}
"""By the name of their convention."""

WITH_GENERIC_SPAN_NAMES = frozenset(each.name for each in CONVENTIONS if each.has_generic_span_names)
"""The names of the conventions in which an agent span's name does not say which agent ran."""

# An error message may quote a prompt, and some senders put a whole JSON schema in the output type.
# A user's id is often a name or an e-mail address.
_FACTS_THAT_MAY_HOLD_CONTENT = (*CONTENT_FACTS, Fact.ERROR_MESSAGE, Fact.OUTPUT_TYPE, Fact.USER_ID)

# Attributes from OpenTelemetry's general conventions that hold no content.
_GENERAL_SAFE_ATTRIBUTES = """
    exception.type exception.escaped http.request.method http.method http.route server.address server.port
    rpc.system rpc.service rpc.method db.system db.system.name db.operation.name messaging.system
    service.* telemetry.* deployment.* cloud.* host.name host.arch os.type container.id container.name
    k8s.cluster.name k8s.namespace.name k8s.deployment.name k8s.pod.name process.pid process.runtime.*
""".split()  # noqa: SIM905 - a table reads better than a list literal


def active_conventions(settings: Settings) -> tuple[Convention, ...]:
    """Return every convention in order of priority. The user's `attributes` settings come first."""
    named = settings.attributes.model_dump(exclude={"kinds"}, exclude_none=True)
    custom = Convention(
        name="custom",
        kinds={
            key: {value.lower(): StepKind(kind) for value, kind in kinds.items()}
            for key, kinds in settings.attributes.kinds.items()
        },
        facts={Fact(fact): named_by_user(key, CONVENTIONS) for fact, key in named.items()},
    )
    return (custom, *CONVENTIONS)


def fact_attributes(conventions: Sequence[Convention], fact: Fact) -> list[Attribute]:
    """Return the attributes that may hold a fact, in order of priority."""
    listed = [attribute for convention in conventions for attribute in convention.facts.get(fact, ())]
    return [*listed, *in_metadata(FACT_NAMES.get(fact, ()), conventions)]


def label_attributes(settings: Settings) -> dict[str, tuple[Attribute, ...]]:
    """Return the attributes that may hold each dimension or label, in order of priority."""
    attributes = {name: named_by_user(key, CONVENTIONS) for name, key in settings.dimensions.items()}
    metadata = {label: in_metadata(names, CONVENTIONS) for label, names in LABEL_NAMES.items()}
    for table in (BUILT_IN_DIMENSIONS, LABELS, *(each.labels for each in CONVENTIONS), metadata):
        for name, keys in table.items():
            attributes[name] = attributes.get(name, ()) + keys
    return {name: keys for name, keys in attributes.items() if keys}


def input_keys(settings: Settings) -> frozenset[str]:
    """Return the attributes that may hold a model call's whole input."""
    attributes = fact_attributes(active_conventions(settings), Fact.INPUT)
    return frozenset(key for key in attributes if isinstance(key, str))


def message_prefixes(conventions: Iterable[Convention]) -> tuple[str, ...]:
    """Return the prefixes of the attributes that hold flattened messages or tool definitions."""
    prefixes = ((each.input_prefix, each.output_prefix, each.tools_prefix) for each in conventions)
    return tuple(prefix for own in prefixes for prefix in own if prefix)


def attributes_without_content(settings: Settings) -> set[str]:
    """Return the attributes that are known to hold no content. A final `*` matches any ending.

    Nothing is known about the attributes in the user's `attributes` settings, so they are not included.
    """
    return {
        *_GENERAL_SAFE_ATTRIBUTES,
        # On another sender's span, a coding agent's plain names may hold anything.
        *_names_ids_and_counts([each for each in CONVENTIONS if not each.coding_agent]),
        *(key for convention in CONVENTIONS for key in convention.safe_attributes),
        *(key for keys in label_attributes(settings).values() for key in keys if isinstance(key, str)),
    }


def _names_ids_and_counts(conventions: Sequence[Convention]) -> set[str]:
    """Return the attributes in `kinds` and `facts` that no convention uses for content."""
    # If an attribute decides the kind merely by being present, nothing is known about its value.
    keys = {
        key
        for convention in conventions
        for key, kinds in convention.kinds.items()
        if kinds.keys() - {ANY_OTHER_VALUE}
    }
    unsafe: set[str] = set()
    for fact in Fact:
        attributes = fact_attributes(conventions, fact)
        if fact in _FACTS_THAT_MAY_HOLD_CONTENT:
            unsafe.update(each if isinstance(each, str) else each.key for each in attributes)
        else:
            keys.update(each for each in attributes if isinstance(each, str))
    prefixes = message_prefixes(conventions)
    return {key for key in keys - unsafe if not key.startswith(prefixes)}
