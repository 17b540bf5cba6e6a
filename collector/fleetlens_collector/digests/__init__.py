"""Reduces texts to digests (see `model/digest.py`). Detectors see only digests, never the content.

Digests are stored and compared across releases, so the hashes for a given text must never change.

Start with `digester.py`. It uses `volatile.py` to ignore ids and times, `marks.py` to recognise what a result
or reply says, and `tool_calls.py` to recognise what a tool call does. `replies.py`, `declining.py` and
`user_messages.py` recognise what symptoms are made of. `phrases.py` matches phrases quickly.
`sketches.py` samples a text's words, and `repetition.py` finds a reply that repeats itself.
"""

from fleetlens_collector.digests.digester import Digester, exact_hash

__all__ = ["Digester", "exact_hash"]
