"""Recognises what a tool call does, from the tool's name and its arguments."""

import re
from collections.abc import Iterator
from functools import lru_cache

from fleetlens_collector.digests.marks import of_report
from fleetlens_collector.digests.phrases import Passage, Phrases, split_words
from fleetlens_core.model.digest import Mark

_NAMES = {
    Mark.WAITS: "sleep wait poll await pause delay",
    Mark.EDITS: "edit write replace patch apply insert update create save modify append fix set",
    Mark.CHECKS: "test tests pytest unittest lint typecheck compile checks",
    Mark.SUCCESS: "final finish completion complete done submit",
}
_READS = frozenset((b"get", b"read", b"list", b"view", b"search", b"find", b"extract"))
# With an object these check something else: `check_inventory`, `build_report`.
_BARE_CHECKS = ({b"check"}, {b"verify"}, {b"validate"}, {b"build"}, {b"ci"})
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")

_WAITS = Phrases(("sleep", r"\d+[smh]?"))
_EDITS = Phrases(
    ("sed perl", "p?i"),
    ("git", "(?:apply|checkout|stash|restore|revert)"),
    ("str", "replace"),
    ("patch", r"p\d"),
    ("pip npm", "install"),
    ("eof tee write", ""),
)
_RUNNERS = frozenset(b"pytest unittest tox jest vitest rspec phpunit ctest test tests check runtests".split())
# Only where a command begins: `grep pytest setup.cfg` runs nothing.
RUNS_CHECK = (
    r"(?m)(?:^|&&|;)[ \t]{0,8}(?:\w{1,30}=\S{0,60} ){0,3}"
    r"(?:timeout \d+s? |(?:uv|poetry) run |npx |(?:ba)?sh )?(?:python[\d.]{0,4} (?:-m )?)?"
    r"(?:(?:pytest|unittest|tox|jest|vitest|rspec|phpunit|ctest)\b|[\w./]{0,40}run_?tests\.(?:py|sh)"
    r"|(?:go|cargo|npm|npm run|pnpm|yarn|make|mvn|gradle|\./gradlew|dotnet|manage\.py) (?:test|check)\b)"
)
_RUNS_CHECK = re.compile(RUNS_CHECK)


def of_call(tool: str, passage: Passage) -> Iterator[Mark]:
    named = _named(tool[:100])
    if Mark.WAITS in named or _WAITS.occur(passage):
        yield Mark.WAITS
    edits = Mark.EDITS in named or _EDITS.occur(passage)
    if edits:
        yield Mark.EDITS
    elif Mark.CHECKS in named or (passage.words & _RUNNERS and _RUNS_CHECK.search(passage.text)):
        yield Mark.CHECKS
    if Mark.SUCCESS in named:
        yield from of_report(passage)


@lru_cache(maxsize=1024)
def _named(tool: str) -> frozenset[Mark]:
    words = set(split_words(_WORD_BREAK.sub(" ", tool)))
    if words - {b"run"} in _BARE_CHECKS:
        return frozenset((Mark.CHECKS,))
    if words & _READS:
        return frozenset()
    return frozenset(mark for mark, names in _NAMES.items() if words.intersection(names.encode().split()))
