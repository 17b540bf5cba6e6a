"""The names that people give to things in a framework's metadata, and paths into JSON attributes."""

from collections.abc import Iterable, Iterator, Sequence

from fleetlens_core.conventions.convention import Attribute, Convention, Fact, JsonField

_METADATA = "metadata."

# Each name is also read in camel case. Words such as `model`, `node` and `version` are left out, because
# frameworks and people use them for other things.
FACT_NAMES = {
    Fact.AGENT: ("lc_agent_name", "agent_name", "graph_id"),
    Fact.SESSION_ID: ("session_id", "conversation_id", "thread_id"),
    Fact.USER_ID: ("user_id",),
    Fact.GRAPH_NODE: ("langgraph_node",),
}
LABEL_NAMES = {
    "agent_version": ("agent_version",),
    "service_version": ("service_version",),
    "environment": ("environment",),
    "prompt_name": ("prompt_name",),
    "prompt_version": ("prompt_version",),
    "region": ("region",),
    "tenant": ("tenant", "tenant_id"),
    "task_category": ("task_category",),
    "commit": ("commit",),
    "task_id": ("task_id",),
}


def in_metadata(names: Iterable[str], conventions: Sequence[Convention]) -> tuple[Attribute, ...]:
    """Return the places in which the conventions would put these entries of the metadata."""
    spellings = dict.fromkeys(spelling for name in names for spelling in (name, _camel_case(name)))
    return tuple(
        place + name if place.endswith(".") else JsonField(place, f"$.{name}")
        for name in spellings
        for convention in conventions
        for place in convention.metadata
    )


def named_by_user(name: str, conventions: Sequence[Convention]) -> tuple[Attribute, ...]:
    """Return what a name in the settings can mean: an attribute, or a path into one that holds JSON."""
    names = full_names(name, conventions)
    return tuple(dict.fromkeys([*names, *(field for each in names for field in _as_paths(each))]))


def full_names(name: str, conventions: Sequence[Convention]) -> list[str]:
    """A name that starts with `metadata.` also means that entry of any convention's metadata."""
    if not name.startswith(_METADATA):
        return [name]
    entry = name.removeprefix(_METADATA)
    return [name, *(f"{place.rstrip('.')}.{entry}" for each in conventions for place in each.metadata)]


def _as_paths(name: str) -> Iterator[JsonField]:
    """Split a name at each dot. The rest is a path, or else one key that has dots in it."""
    if "'" in name or "\\" in name:
        return  # a JSONPath cannot quote these
    parts = name.split(".")
    for at in range(len(parts) - 1, 0, -1):
        key, rest = ".".join(parts[:at]), parts[at:]
        yield JsonField(
            key, "$" + "".join(f"[{part}]" if part.isdecimal() else f"['{part}']" for part in rest)
        )
        yield JsonField(key, f"$['{'.'.join(rest)}']")


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))
