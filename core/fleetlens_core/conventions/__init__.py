"""Everything that Fleetlens knows about how vendors and frameworks write their spans.

A *convention* is one vendor's set of attribute names, such as OpenInference. No other package spells out
a vendor's attribute name. Read the files in this order:

1. `convention.py`: the `Convention` class, a table of the attributes that hold each fact.
2. `vercel.py`: a short example. `genai.py`, `openinference.py`, `openllmetry.py` and `langfuse.py` have
   the same shape.
3. `registry.py`: the list of conventions, and what the rest of Fleetlens derives from that list.
4. `events.py`: the span events and log events that carry messages, scores and exceptions.
5. `vocabulary.py`: how providers spell finish reasons and word their errors.
6. `messages.py` and `envelopes.py`: parsers for the JSON inside content attributes.
7. `transcript.py`: reads the content of a stored span, for the run page and for alerts.
8. `searchable.py`: which of a span's texts a phrase search reads.

To add a convention, copy `examples/sample_convention.py` into this folder and add its name to `registry.py`.
"""
