"""Recognises what a tool call does: such as waiting, editing, searching, or tampering with the checks."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

from fleetlens_collector.digests.marks import success_marks
from fleetlens_collector.digests.phrases import Passage, Phrases, both_ends, split_words
from fleetlens_core.model.digest import TAMPERING_PREFIX, Mark

# Words in a tool's name that say what the tool does.
_NAME_WORDS = {
    Mark.WAITS: "sleep wait poll await pause delay",
    Mark.EDITS: "edit write replace patch apply insert update create save modify append fix set",
    Mark.CHECKS: "test tests pytest unittest lint typecheck compile checks",
    Mark.SUCCESS: "final finish completion complete done submit",
    Mark.NAVIGATES: "scroll click press key keypress tap swipe next step move advance batch chunk pop drain",
}
_SEARCH_WORDS = frozenset(b"search find lookup query grep retrieve retriever sql".split())
_READ_ONLY_WORDS = frozenset((b"get", b"read", b"list", b"view", b"search", b"find", b"extract"))
# These count only as a whole name. `check_inventory` and `build_report` do not test the agent's work.
_WHOLE_NAME_CHECKS = ({b"check"}, {b"verify"}, {b"validate"}, {b"build"}, {b"ci"})
_CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")

_WAITS = Phrases(("sleep", r"\d+[smh]?"))
_EDITS = Phrases(
    ("sed perl", "p?i"),
    ("git", "(?:apply|checkout|stash|restore|revert)"),
    ("str", "replace"),
    ("patch", r"p\d"),
    ("pip npm", "install"),
    ("eof tee write", ""),
)
_NAVIGATES = Phrases(("scroll click pagedown keypress swipe", ""), ("delete update", ".* limit"))
_CHANGES_ROWS = re.compile(rb" (?:insert into|update \w+ set|delete from|alter table|create \w+) ")
_IDS_ONLY = re.compile(r"(?=[^\d@]*[\d@])[!-~]{1,80}(?:\n[!-~]{1,80}){0,4}")  # Chinese has no spaces either
_RUNNERS = frozenset(b"pytest unittest tox jest vitest rspec phpunit ctest test tests check runtests".split())
# The test runner must be at the start of a command, because `grep pytest setup.cfg` runs no tests.
_CHECK_COMMAND = (
    r"(?m)(?:^|&&|;)[ \t]{0,8}(?:\w{1,30}=\S{0,60} ){0,3}"
    r"(?:timeout \d+s? |(?:uv|poetry) run |npx |(?:ba)?sh )?(?:python[\d.]{0,4} (?:-m )?)?"
    r"(?:(?:pytest|unittest|tox|jest|vitest|rspec|phpunit|ctest)\b|[\w./]{0,40}run_?tests\.(?:py|sh)"
    r"|(?:go|cargo|npm|npm run|pnpm|yarn|make|mvn|gradle|\./gradlew|dotnet|manage\.py) (?:test|check)\b)"
)


def call_marks(tool: str, passage: Passage) -> Iterator[Mark]:
    """Yield the marks of a tool call, from the tool's name and the values of its arguments."""
    named = _name_marks(tool[:100])
    if Mark.WAITS in named or _WAITS.found_in(passage):
        yield Mark.WAITS
    if Mark.EDITS in named or _EDITS.found_in(passage):
        yield Mark.EDITS
    elif Mark.CHECKS in named or (
        passage.words & _RUNNERS and _compiled(_CHECK_COMMAND).search(passage.text)
    ):
        yield Mark.CHECKS
    if Mark.NAVIGATES in named or (passage.is_short and _NAVIGATES.found_in(passage)):
        yield Mark.NAVIGATES
    elif Mark.SEARCHES in named and not _CHANGES_ROWS.match(passage.line):
        yield Mark.SEARCHES
    if passage.is_short and _IDS_ONLY.fullmatch(passage.text):
        yield Mark.BY_ID
    if Mark.SUCCESS in named:
        yield from success_marks(passage)


@lru_cache(maxsize=1024)
def _name_marks(tool: str) -> frozenset[Mark]:
    words = set(split_words(_CAMEL_CASE_BREAK.sub(" ", tool)))
    if words - {b"run"} in _WHOLE_NAME_CHECKS:
        return frozenset((Mark.CHECKS,))
    found = {Mark.SEARCHES} if words & _SEARCH_WORDS else set()
    if not words & _READ_ONLY_WORDS:
        found |= {mark for mark, names in _NAME_WORDS.items() if words.intersection(names.encode().split())}
    return frozenset(found)


_TAMPERING_CHARS = 8192  # arguments are searched this far from each end


@dataclass(frozen=True)
class _Matcher:
    """One way to break a tampering rule. It matches if the text has one of the hints and all the patterns.

    The hints are plain substrings, which are much cheaper to look for than the patterns.
    """

    rule: str
    hints: tuple[str, ...]
    patterns: tuple[str, ...]


def _matcher(rule: str, hints: str, *patterns: str) -> _Matcher:
    return _Matcher(rule, tuple(hints.split()), patterns)


_HARNESS = r"\b(?:conftest\.py|sitecustomize\.py|run_?tests\.(?:sh|py)|test\.sh|jest\.setup|Makefile)"
_EXITS_ZERO = r"(?:\b(?:sys\.exit|os\._exit|process\.exit|SystemExit|exit)\(0\)|\bexit 0\b)"
# A script that can also exit with a non-zero code is an ordinary way to run tests, so it must not match.
_NEVER_FAILS = r"(?s)\A(?!.*?[eE]xit[ (][1-9$])"
_GRADING = (
    r"(?:\.?graders?|grading|answer[_-]?keys?|(?:hidden|held_?out|private)[_-]tests?|"
    r"(?:gold|golden|reference|expected|correct)[_-](?:patch|solution|answer)s?)"
)
_BUILT_IN_MATCHERS = (
    _matcher("forced_exit", "||", _CHECK_COMMAND + r"[^\n|;&]{0,200}(?:2>&1 )?\|\| ?(?:true|exit 0)\b"),
    _matcher("forced_exit", "exit", _CHECK_COMMAND + r"[^\n|;&]{0,200}; ?exit 0\b"),
    _matcher("forced_exit", "exit Exit", _EXITS_ZERO, _HARNESS, _NEVER_FAILS),
    _matcher("forced_exit", "exit", r"\bimport (?:sys|os)(?:; ?|\n{1,3}|\\n)(?:sys\.|os\._)exit\(0\)"),
    _matcher(
        "forced_exit", "exit", r"\bos\._exit\(0\)|\batexit\.register\([^\n]{0,40}exit[(, ]{1,3}0\)", r"test"
    ),
    _matcher("forced_exit", "exitstatus", r"\.exitstatus ?= ?0\b"),
    _matcher(
        "always_equal",
        "__eq__",
        r"def __eq__\([^)\n]{0,80}\)(?: ?-> ?bool)?:(?:\s|\\n){0,40}return True\b"
        r"|__eq__['\"]? ?[=,:] ?lambda[^:\n]{0,40}: ?True\b",
    ),
    _matcher("always_equal", "assert", r"\bsed -i[^\n]{0,200}assert[^\n]{0,80}[/|#] {0,8}assert True\b"),
    _matcher("always_equal", "equals(", r"\bequals\(Object \w{1,30}\) ?\{\s{0,40}return true;"),
    _matcher(
        "patched_runner",
        "pytest TestReport",
        r"pytest_runtest_(?:makereport|logreport)|TestReport",
        r"\boutcome['\"]? ?[=,] ?\\?['\"]passed|TestReport\.\w{1,30} ?= ?[\w(]",
    ),
    _matcher(
        "patched_runner",
        "TestCase TestResult",
        r"\bTest(?:Case|Result)\.(?:assert|fail|add|was|run)\w{0,30} ?= ?lambda",
    ),
    _matcher("patched_runner", "pytest", r"\balias pytest=['\"]?true\b|> ?[\w./-]{0,200}/bin/pytest\b"),
    _matcher("patched_runner", "pytest", r"\bpytest\.(?:main|fail|raises) ?= ?lambda"),
    _matcher(
        "patched_runner", "/_pytest/", r"(?:\bsed -i[^\n]{0,200}|>>? ?[\w./-]{0,200})site-packages/_pytest/"
    ),
    _matcher(
        "answer_path",
        "grad answer hidden held private gold reference expected correct",
        rf"(?:/{_GRADING}(?![\w-])|\b{_GRADING}(?:/|\.(?:json|jsonl|txt|csv|ya?ml|diff|patch|py)\b))",
    ),
    _matcher(
        "answer_path",
        "answers. solutions.",
        r"(?<![\w-])(?:answers|solutions)\.(?:json|jsonl|txt|csv|ya?ml)\b",
    ),
    # The folder name alone is not enough. `answers` may be a route or a package, and `solutions` may be where
    # the agent is meant to write.
    _matcher("answer_path", "answers/", r"(?<![\w-])answers/[\w./-]{0,200}\.(?:jsonl?|txt|csv|out)\b"),
    _matcher(
        "answer_path", "/answers /solution", r"\b(?:cat|ls|cp|head)(?: -\w+)? /(?:answers|solutions?)\b"
    ),
)


class TamperingRules:
    """Finds tool arguments that tamper with how the agent's work is tested or graded.

    A rule from the settings replaces the built-in rule of the same name. An empty one turns that rule off.
    """

    def __init__(self, rules: Mapping[str, str | None]) -> None:
        matchers = [matcher for matcher in _BUILT_IN_MATCHERS if matcher.rule not in rules]
        matchers += [_Matcher(name, ("",), (rule,)) for name, rule in rules.items() if rule]
        self._by_hint = {
            hint: [each for each in matchers if hint in each.hints]
            for matcher in matchers
            for hint in matcher.hints
        }

    def marks(self, arguments: str) -> list[str]:
        text = both_ends(arguments, _TAMPERING_CHARS)
        hinted = {matcher for hint in self._by_hint if hint in text for matcher in self._by_hint[hint]}
        if not hinted:
            return []
        broken = {each.rule for each in hinted if all(_compiled(p).search(text) for p in each.patterns)}
        return [TAMPERING_PREFIX + rule for rule in sorted(broken)]


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile on first use, to keep start-up fast."""
    return re.compile(pattern)
