"""Prompt variants: the stable part of an agent's system prompts and tool definitions."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.owners import Owners

PROMPT_VARIANT = "prompt_variant"
"""The name of the dimension."""
PROMPTS = "prompts"
"""The key in `Run.details` of the run's `RunPrompts`."""
COMMON_PROMPTS = "common_prompts"
"""The topic under which the variants of each agent's commonest prompts are learned."""
PROMPT_CHANGE = "prompt_change"
"""The key in a finding's evidence that says how the prompt changed. `docs/guides/prompt-variants.md` has its
fields."""
TAGS = ("prompt_name", "prompt_version", "agent_version", "service_version", "commit")
"""The dimensions by which a user can name a prompt. Not every release does: a model names no prompt."""
HASHED_SENTENCE = "hash_of_one_sentence_"
"""When content is not stored, each sentence of a prompt is replaced by this word and a few hex digits."""
PLACEHOLDER = "\0"
"""Stands for a placeholder in a template's text. The collector removes this character from prompts."""


SENTENCE_BREAK = re.compile(r"\n|(?<=[.!?]) |(?<=。)")
"""The collector hashes the sentences that the diffs count, so both must split a prompt in the same way."""


class RunPrompts(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """A run's prompts, and what the variants job has said about them. It is also the value of its note."""

    ids: list[int]
    """The distinct values of `Content.instructions` in the run's model calls."""
    answered: bool = False
    """True if the job has seen these prompts. The variant may still be unknown."""
    variant: str = ""
    roles: int = 0
    """A number for the set of roles that ran, such as writer and critic. It is 0 if they are not known."""
    presumed: bool = False
    """True if the tracker took the answer from `COMMON_PROMPTS`, and has no note from the job."""


CommonPrompts = dict[str, tuple[str, int]]
"""An agent's value under `COMMON_PROMPTS`: the variant and the roles, by `prompts_key`."""


def prompts_key(ids: Iterable[int]) -> str:
    return " ".join(map(str, sorted(ids)))


class Template(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One version of one prompt. Its text can gain placeholders, but its id never changes."""

    id: str
    role: str
    """The id of the first template for the same job, such as the critic's first prompt."""
    text: str
    """The constant text, with `PLACEHOLDER` for each part that varies."""
    longest: list[int | None] = []
    """For each placeholder, the characters in its longest value, or None if a value had several sentences."""
    born: int = 0
    """The agent's count of sessions at the template's first run."""
    is_change: bool = False
    """True if it appeared after the agent's runs had long been without it."""
    edit: str = ""
    """A hash of the edit that made it. The same edit in several agents is one release, and gets one id."""
    witness: str = ""
    """The id of a recent trace that has all the text. If it is erased and no other has, the template goes."""


class Variant(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Templates that are used together, at most one for each role."""

    id: str
    templates: list[str]
    previous: str = ""
    """The id of the variant that this one was most probably edited from."""
    first_seen: int = 0
    last_seen: int = 0


class AgentVariants(Row, kw_only=True):
    """All that is known about one agent's prompts: a row of the `prompt_variants` table."""

    json_fields = ("templates", "variants")

    agent: str
    sessions: int = 0
    """The number of sessions seen. It is the clock by which a change counts as new."""
    templates: list[Template] = []
    variants: list[Variant] = []
    owners: Owners = {}
    """Of all the runs that the templates may have been learned from."""
    full: bool = False
    """True if the latest new prompt got no variant, because a limit was reached."""
    version: int = 0

    def variant(self, variant_id: str) -> Variant | None:
        return next((each for each in self.variants if each.id == variant_id), None)

    def templates_of(self, variant: Variant) -> list[Template]:
        return [each for each in self.templates if each.id in variant.templates]


def is_plain_text(text: str) -> bool:
    """Return True if a prompt or a template has words, and not only hashes and placeholders."""
    return HASHED_SENTENCE not in text and bool(text.replace(PLACEHOLDER, "").strip())


def readable(template: Template) -> str | None:
    """Return the template as people see it, or None if it was made from hashes."""
    return None if HASHED_SENTENCE in template.text else template.text.replace(PLACEHOLDER, "{…}")


def diff_lines(evidence: dict[str, Any]) -> list[str]:
    """Return the prompt's changed text in a finding's evidence, as lines that begin with - or +."""
    change = evidence.get(PROMPT_CHANGE, {})
    lines = [
        f"{sign} {line}"
        for edit in change.get("edits") or ()
        for sign, side in (("-", "removed"), ("+", "added"))
        for line in edit[side].splitlines()
    ]
    return [*lines, f"and {more} more edits"] if (more := change.get("more_edits")) else lines
