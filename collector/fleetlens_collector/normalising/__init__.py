"""Turns spans and log events in any convention into steps and scores.

`normaliser.py` runs the other files in this order:

1. `attributes.py` picks the value of each fact and label from a span's attributes, after `coding_agents.py`
   has marked the spans that coding agents sent.
2. `step_columns.py` cleans those values up: the kind, times, finish reason and, in `token_counts.py`, tokens.
3. `errors.py` decides whether the span failed, and how.
4. `texts.py` gathers the span's messages, arguments and results.
5. `content.py` reduces those texts to digests, with the `digests` package.
   It uses `inputs.py` on a model's input, and `tool_schemas.py` and `given_arguments.py` on the tool calls
   in a reply.
6. `scores.py` reads the scores.

The vendors' attribute names come from `fleetlens_core.conventions`.
"""

from fleetlens_collector.normalising.normaliser import Normalised, Normaliser

__all__ = ["Normalised", "Normaliser"]
