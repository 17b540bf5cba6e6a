"""The two output streams. Text from spans is printed as text, never as markup or escape codes."""

import logging
import re

from rich.console import Console

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(" ", text)


def warn(message: str) -> None:
    err.print(f"warning: {printable(message)}", style="yellow", soft_wrap=True)


def start_logging(level: int = logging.INFO) -> None:
    """Libraries stay at WARNING: some log whole URLs, which may be secrets, at INFO."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    for package in (
        "fleetlens",
        "fleetlens_analytics",
        "fleetlens_api",
        "fleetlens_collector",
        "fleetlens_core",
    ):
        logging.getLogger(package).setLevel(level)
    # The store reports each of these failures itself, with the remedy.
    for library in ("clickhouse_connect", "urllib3"):
        logging.getLogger(library).handlers = [logging.NullHandler()]
        logging.getLogger(library).propagate = False
