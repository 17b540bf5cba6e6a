"""The mode that stores no content. Only attributes that are known to hold none are kept."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fleetlens_collector.decoding.columns import Part, SpanColumns
from fleetlens_collector.digests import Digester
from fleetlens_collector.redaction.rules import MARKER
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS, LABELS
from fleetlens_core.model.step import ErrorClass
from fleetlens_core.settings import Settings

_ALLOWED = """
    gen_ai.operation.name gen_ai.system gen_ai.provider.name gen_ai.conversation.id gen_ai.output.type
    gen_ai.conversation.compacted gen_ai.agent.id gen_ai.agent.name gen_ai.workflow.name
    gen_ai.request.model gen_ai.request.max_tokens gen_ai.request.temperature gen_ai.request.top_p
    gen_ai.request.top_k gen_ai.request.seed gen_ai.response.id gen_ai.response.model
    gen_ai.response.finish_reasons gen_ai.usage.* gen_ai.aggregated_usage.* gen_ai.server.time_to_first_token
    gen_ai.tool.name gen_ai.tool.type gen_ai.tool.status gen_ai.tool.call.id
    gen_ai.evaluation.name gen_ai.evaluation.score.value gen_ai.evaluation.score.label

    openinference.span.kind agent.name tool.name tool.id session.id graph.node.id llm.model_name
    llm.provider llm.system llm.finish_reason llm.token_count.* llm.cost.* llm.usage.* llm.request.type
    traceloop.span.kind traceloop.workflow.name traceloop.entity.name
    ai.operationId ai.model.id ai.model.provider ai.usage.* ai.response.id ai.response.model
    ai.response.finishReason ai.toolCall.id ai.toolCall.name ai.telemetry.functionId
    langfuse.observation.type langfuse.observation.level langfuse.observation.model.name
    langfuse.observation.usage_details langfuse.observation.cost_details

    error.type exception.type exception.escaped http.request.method http.response.status_code http.route
    http.method http.status_code server.address server.port rpc.system rpc.service rpc.method
    db.system db.system.name db.operation.name messaging.system

    service.* telemetry.* deployment.* cloud.* host.name host.arch os.type container.id container.name
    k8s.cluster.name k8s.namespace.name k8s.deployment.name k8s.pod.name process.pid process.runtime.*
""".split()  # noqa: SIM905 - a table reads better than a list literal

# Some SDKs put a whole log message in an event's name.
_EVENT_NAME = r"^[A-Za-z0-9_.:/-]{0,100}$"

# A provider's refusal states the model's window, which the context detector reads. Its wording and the
# numbers beside that wording are kept, in case the error also quotes the prompt.
_REFUSAL_WORD = (
    "(?:maximum|max|context|length|window|limit|input|prompt|messages?|requested|resulted|tokens?|count"
    "|exceeds?|exceeded|allowed|number|configured|too|long|is|in|of|the|your|you|model|size|only|with|and"
    "|max_(?:new_)?tokens|however|this|has|most|at|be|must|than|supports?|up|to|[0-9][0-9,]*)"
)
_REFUSAL = re.compile(
    rf"\b(?![0-9]){_REFUSAL_WORD}(?:[ :()<>=+,.`]+{_REFUSAL_WORD}){{2,}}\b\)?", re.IGNORECASE
)
_ABOUT_SIZE = re.compile("token|context", re.IGNORECASE)
# A terse error must stay terse, and no other become so: the context detector takes a refusal that
# gives no reason, such as "400 Bad Request", for a possible overflow.
_TERSE_WORDS = 3
# Letters, because detectors that compare error messages ignore the numbers in them.
_AS_LETTERS = str.maketrans("0123456789abcdef", "ghijklmnopqrstuv")


class ContentStripper:
    def __init__(self, settings: Settings) -> None:
        named = [
            *_ALLOWED,
            *(key for keys in (*BUILT_IN_DIMENSIONS.values(), *LABELS.values()) for key in keys),
            *settings.dimensions.values(),
            *settings.redaction.keep_attributes,
        ]
        self._keys = {key for key in named if not key.endswith("*")}
        self._prefixes = tuple(key[:-1] for key in named if key.endswith("*"))
        self._digester = Digester(settings)

    def spans(self, columns: SpanColumns) -> SpanColumns:
        columns = columns.map(lambda part: replace(part, attributes=part.attributes.filter(self._kept(part))))
        messages, names = columns.spans.columns["status_message"], columns.events.columns["names"]
        messages = pc.if_else(pc.equal(messages, ""), "", MARKER)
        names = pc.if_else(pc.match_substring_regex(names, _EVENT_NAME), names, MARKER)
        return replace(
            columns,
            spans=replace(columns.spans, columns={**columns.spans.columns, "status_message": messages}),
            events=replace(columns.events, columns={**columns.events.columns, "names": names}),
        )

    def steps(self, steps: pa.Table) -> pa.Table:
        """An error's message may quote arguments or results, so it becomes a fingerprint."""
        errors = zip(steps["error"].to_pylist(), steps["error_message"].to_pylist(), strict=True)
        messages = pa.array([text and self._message(error, text) for error, text in errors], pa.string())
        return steps.set_column(steps.column_names.index("error_message"), "error_message", messages)

    def _kept(self, part: Part) -> NDArray[np.bool_]:
        return part.attributes.keys_where(
            lambda keys: [key in self._keys or key.startswith(self._prefixes) for key in keys.to_pylist()]
        )

    def _message(self, error: str, text: str) -> str:
        if error == ErrorClass.CONTEXT_LENGTH and (
            wording := [each for each in _REFUSAL.findall(text) if _ABOUT_SIZE.search(each)]
        ):
            return " … ".join(wording)
        fingerprint = f"{self._digester.text(text).fingerprint % 2**64:016x}".translate(_AS_LETTERS)
        terse = len(text.split(maxsplit=_TERSE_WORDS)) <= _TERSE_WORDS
        return f"{MARKER} {fingerprint}" if terse else f"{MARKER} explanation with fingerprint {fingerprint}"
