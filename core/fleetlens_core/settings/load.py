"""Loads settings from a YAML file, `FLEETLENS_*` variables and flags. Each overrides the one before."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings

_PREFIX = "FLEETLENS_"
# Variables for the test suite and for tokens have the same prefix, but are not settings.
_OTHER_PREFIXES = ("FLEETLENS_TEST_", "FLEETLENS_TOKEN")


class _Loader(yaml.SafeLoader):
    """A YAML loader that rejects a repeated key. The standard loader silently drops the first value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name!r} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def load_settings(
    config: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Settings:
    """Return the validated settings. A flag whose value is None counts as not given."""
    values = _read_file(config) if config else {}
    variables = _read_variables(environment)
    for path, (_, value) in variables.items():
        for key in reversed(path[1:]):
            value = {key: value}
        values = _merge(values, {path[0]: value})
    values = _merge(values, {name: value for name, value in (flags or {}).items() if value is not None})
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        names = {path: name for path, (name, _) in variables.items()}
        problems = "\n".join(_describe(problem, names) for problem in error.errors())
        raise FleetlensError(
            f"Bad settings (docs/reference/settings.md lists them all):\n{problems}"
        ) from None


def _read_file(config: Path) -> dict[str, Any]:
    try:
        values = yaml.load(config.read_bytes(), _Loader)
    except OSError as error:
        raise FleetlensError(f"Cannot read the settings file {config}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        # PyYAML's own message quotes the line, which may contain a secret.
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "it is not UTF-8 or UTF-16 text"
        raise FleetlensError(f"{config}{where}: not valid YAML: {problem}.") from None
    if values is not None and not isinstance(values, dict):
        raise FleetlensError(f"{config} must hold `key: value` pairs.")
    return values or {}


def _read_variables(environment: Mapping[str, str]) -> dict[tuple[str, ...], tuple[str, Any]]:
    """Return each variable's name and value, keyed by the path of the setting.

    For example, `FLEETLENS_SAMPLING__SETTLE` sets `sampling.settle`. Lists and maps are written as in YAML.
    """
    found: dict[tuple[str, ...], tuple[str, Any]] = {}
    for name, text in sorted(environment.items()):
        if not name.startswith(_PREFIX) or name.startswith(_OTHER_PREFIXES):
            continue
        path = tuple(name.removeprefix(_PREFIX).lower().split("__"))
        structured = text.startswith(("[", "{")) and path[-1] not in ("password", "secret")
        try:
            found[path] = name, yaml.safe_load(text) if structured else text
        except yaml.YAMLError:
            raise FleetlensError(f"{name} is not a valid YAML or JSON value.") from None
    return found


def _merge(base: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both else value
    return merged


def _describe(problem: Mapping[str, Any], variables: Mapping[tuple[str, ...], str]) -> str:
    """Format one pydantic error as a line that names the setting, and its variable if one set it."""
    path = tuple(str(part) for part in problem["loc"])
    unknown = problem["type"] == "extra_forbidden"
    message = "unknown key" if unknown else problem["msg"].removeprefix("Value error, ")
    if not path:
        return f"  {message}"
    source = next((f" (from {name})" for at, name in variables.items() if at[: len(path)] == path), "")
    return f"  {'.'.join(path)}{source}: {message}"
