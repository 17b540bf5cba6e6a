"""Prints docs/reference/settings.md from the settings model. `make docs` writes it."""

from collections.abc import Iterator
from datetime import timedelta
from enum import Enum
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ByteSize, SecretStr
from pydantic.fields import FieldInfo

from fleetlens_core.settings import Settings

_INTRODUCTION = """# Settings

Settings come from a YAML file (`--config`), then `FLEETLENS_*` variables, then flags. An unknown or repeated
key is an error.

- In a variable, `__` separates the levels: `FLEETLENS_SAMPLING__BASELINE_RATE=0.1`. Lists and maps are
  written as in YAML: `FLEETLENS_ROLES='[collector]'`. Variables that begin with `FLEETLENS_TOKEN` or
  `FLEETLENS_TEST_` are not read as settings.
- Durations are written like `500ms`, `30s`, `1h30m` or `7d`, and sizes like `64MiB`.
- Below, `[]` marks the entries of a list, and `<name>` those of a map.

This page is generated from the settings model by `make docs`.
"""
_TIME_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SIZE_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}


def _sections(annotation: Any, suffix: str = "") -> Iterator[tuple[str, type[BaseModel]]]:
    """Yield each settings model nested in a type, with the suffix for its path, such as `[]` for a list."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield suffix, annotation
    for argument in get_args(annotation):
        yield from _sections(argument, suffix + {list: "[]", dict: ".<name>"}.get(get_origin(annotation), ""))


def _in_units(amount: float, units: dict[str, int], smallest: str) -> str:
    whole = (f"{amount // size:.0f}{unit}" for unit, size in units.items() if amount and not amount % size)
    return next(whole, f"{amount:g}{smallest}")


def _show(value: Any) -> str:
    match value:
        case timedelta():
            return _in_units(value.total_seconds(), _TIME_UNITS, "s")
        case ByteSize():
            return _in_units(value, _SIZE_UNITS, "B")
        case Enum():
            return str(value.value)
        case SecretStr():
            return _show(value.get_secret_value())
        case list() | tuple():
            return f"[{', '.join(map(_show, value))}]"
        case dict():
            return f"{{{', '.join(f'{_show(key)}: {_show(each)}' for key, each in value.items())}}}"
        case None | bool():
            return {None: "null", True: "true", False: "false"}[value]
    return str(value) or '""'


def _rows(path: str, field: FieldInfo) -> Iterator[str]:
    default = field.get_default(call_default_factory=True)
    if not isinstance(default, BaseModel):
        shown = "required" if field.is_required() else f"`{_show(default)}`"
        meaning = " ".join((field.description or "").split()).replace("|", r"\|")
        yield f"| `{path}` | {shown} | {meaning} |"
    for suffix, model in _sections(field.annotation):
        for name, inner in model.model_fields.items():
            yield from _rows(f"{path}{suffix}.{inner.alias or name}", inner)


def reference() -> str:
    groups: dict[str, list[str]] = {}
    for name, field in Settings.model_fields.items():
        title = f"`{name}`" if any(_sections(field.annotation)) else "General"
        groups.setdefault(title, []).extend(_rows(name, field))
    head = "| Setting | Default | Meaning |\n| --- | --- | --- |"
    tables = ["\n".join([f"## {title}\n", head, *dict.fromkeys(rows), ""]) for title, rows in groups.items()]
    return "\n".join([_INTRODUCTION, *tables])


if __name__ == "__main__":
    print(reference(), end="")
