"""The rules of docs/architecture.md that import-linter cannot hold. Each check is also shown a breach."""

import ast
import re
from pathlib import Path

import pytest

from fleetlens_analytics.pipeline import STAGES
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.registry import CONVENTIONS, fact_attributes
from fleetlens_core.store.migrations import migrations

PROJECT = Path(__file__).parents[1]
SOURCE = {
    str(path.relative_to(PROJECT)): ast.parse(path.read_text())
    for folder in ("core", "collector", "analytics", "api", "cli")
    for path in (PROJECT / folder).rglob("*.py")
}
TABLES = {getattr(change, "name", None) for changes in migrations().values() for change in changes} - {None}
STORE_CALL = re.compile(
    r"store\.(arrow|command|delete|drop_partition|frame|insert|insert_arrow|rows|scalar|select)$"
    r"|\b(write_batch|select_spans|select_by_trace)$"
)
VENDOR_NAMES = {key for fact in Fact for key in fact_attributes(CONVENTIONS, fact) if "." in str(key)}
PIPELINE = "analytics/fleetlens_analytics/pipeline.py"


def outside(*prefixes):
    return {path: tree for path, tree in SOURCE.items() if not path.startswith(prefixes)}


def breaches(check, files):
    return {path: found for path, tree in files.items() if (found := check(tree))}


def strings(tree):
    """String values, without docstrings."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [node.value for node in constants if isinstance(node.value, str) and id(node) not in docstrings]


def job_classes(tree):
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return [each.name for each in classes if any(getattr(node, "name", "") == "tick" for node in each.body)]


def table_access(tree):
    """SQL that names a table, and statements run on the store."""
    names_a_table = re.compile(rf"\b(FROM|INTO|JOIN|TABLE)\s+({'|'.join(TABLES)}|system\.\w+)\b|\bFROM $")
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [text for text in strings(tree) if names_a_table.search(text)] + [
        ast.unparse(call) for call in calls if STORE_CALL.search(ast.unparse(call))
    ]


def vendor_names(tree):
    """Strings that are a vendor's attribute name. A sentence of advice may still mention one."""
    pattern = re.compile(r"(gen_ai|llm|ai|langfuse|traceloop|openinference|input|output|gcp)\.[\w.{}*]*")
    return [text for text in strings(tree) if text in VENDOR_NAMES or pattern.fullmatch(text)]


def test_the_pipeline_names_every_job_of_the_analytics_role():
    in_analytics = {path: tree for path, tree in SOURCE.items() if path.startswith("analytics/")}
    jobs = {name for names in breaches(job_classes, in_analytics).values() for name in names}
    health_jobs = SOURCE["analytics/fleetlens_analytics/health/jobs.py"]
    health = {node.id for node in ast.walk(health_jobs) if isinstance(node, ast.Name)}
    in_every_replica = {"LeaseKeeper", "Watchdog"}
    assert jobs - health - in_every_replica == {stage.make_job.__name__ for stage in STAGES}


def test_the_collector_has_only_the_job_that_loads_the_spool():
    in_collector = {path: tree for path, tree in SOURCE.items() if path.startswith("collector/")}
    assert [Path(path).parent.name for path in breaches(job_classes, in_collector)] == ["spool"]


def test_only_queries_and_the_store_name_a_table():
    files = outside("core/fleetlens_core/queries/", "core/fleetlens_core/store/")
    assert breaches(table_access, files) == {}


def test_vendor_attribute_names_are_only_in_conventions():
    # The demo plays an instrumented agent, and two file readers rebuild one's spans. They write these names.
    files = outside(
        "core/fleetlens_core/conventions/",
        "core/fleetlens_core/store/migrations/",
        "cli/fleetlens/demo/",
        "cli/fleetlens/replay/files/readers/langfuse.py",
        "cli/fleetlens/replay/files/readers/span_list.py",
    )
    assert breaches(vendor_names, files) == {}


@pytest.mark.parametrize(
    ("folder", "other"), [("tests", "benchmarks"), ("benchmarks", "tests"), ("testkit", "tests|benchmarks")]
)
def test_tests_and_benchmarks_share_code_only_through_testkit(folder, other):
    imports_other = re.compile(rf"^\s*(from|import) ({other})\b", re.MULTILINE)
    assert [path for path in (PROJECT / folder).rglob("*.py") if imports_other.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("check", "code"),
    [
        (table_access, 'sql = f"SELECT {columns} FROM summaries FINAL"'),
        (table_access, "self._store.insert(table, rows)"),
        (table_access, 'sql = f"SELECT 1 FROM {table}"'),
        (table_access, "write_batch(store, stream, table, rows)"),
        (vendor_names, 'span.attributes["tool.name"]'),
        (vendor_names, 'span.attributes["gen_ai.tool.name"]'),
        (job_classes, "class Unlisted:\n    def tick(self): ..."),
    ],
)
def test_a_breach_is_noticed(check, code):
    assert check(ast.parse(code))
