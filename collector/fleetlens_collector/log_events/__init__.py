"""Makes spans from log events, so that they are analysed, stored and shown as spans are.

1. `agent_spans.py` makes a span of each prompt, model call and tool call that a coding agent logs.
2. `prompt_starts.py` moves such a span into the trace of its prompt, if only the order of events shows that.
3. `content_spans.py` keeps the messages that log events add to an ordinary span.
4. `unread.py` leaves a sign if an unknown agent logs model calls.

`requests.py` has what they share.
"""
