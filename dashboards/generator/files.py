"""Renders the dashboards as the JSON files that are committed."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.generator.boards import cohorts, context, fleet, loops, pipeline, traces

JSON_DIR = Path(__file__).parents[1] / "json"


def rendered() -> dict[str, str]:
    """Return each file's text, keyed by file name."""
    boards = [module.dashboard() for module in (fleet, cohorts, context, loops, traces, pipeline)]
    return {
        f"{board.uid}.json".removeprefix("fleetlens-"): json.dumps(board, cls=JSONEncoder, indent=2) + "\n"
        for board in boards
    }
