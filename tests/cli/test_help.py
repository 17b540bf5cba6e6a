import re

from testkit.server import fleetlens


def test_help_loads_none_of_the_slow_libraries():
    done = fleetlens("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "analyze" in done.stdout
    assert "typer" in loaded
    assert loaded & {"pydantic", "polars", "pyarrow", "numpy", "fastapi"} == set()
