"""The OTLP messages in a form that ptars can turn into Arrow.

Arrow has no recursive types, so this copies the official descriptors and retypes the fields that
recurse as bytes, which is the same on the wire. Resources and scopes become bytes too: most requests
repeat the same ones, and only the distinct ones are decoded.
"""

from collections.abc import Sequence
from functools import cache

import pyarrow as pa
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2
from ptars import HandlerPool

# An export request is the same on the wire as `TracesData`.
TRACES = trace_pb2.TracesData.DESCRIPTOR.full_name
RESOURCE = resource_pb2.Resource.DESCRIPTOR.full_name
SCOPE = common_pb2.InstrumentationScope.DESCRIPTOR.full_name

_OPAQUE = {
    ("AnyValue", "array_value"),
    ("AnyValue", "kvlist_value"),
    ("Resource", "entity_refs"),
    ("ResourceSpans", "resource"),
    ("ScopeSpans", "scope"),
}


def to_arrow(message: str, payloads: Sequence[bytes]) -> pa.StructArray:
    """One element for each serialised message of the type with this full name."""
    descriptors, handlers = _pools()
    handler = handlers.get_for_message(descriptors.FindMessageTypeByName(message))
    return handler.list_to_record_batch(list(payloads)).to_struct_array()


@cache
def _pools() -> tuple[DescriptorPool, HandlerPool]:
    descriptors = DescriptorPool()
    for module in (common_pb2, resource_pb2, trace_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            for field in message.field:
                if (message.name, field.name) in _OPAQUE:
                    field.type = FieldDescriptorProto.TYPE_BYTES
                    field.ClearField("type_name")
        descriptors.Add(file)
    return descriptors, HandlerPool([descriptors.FindFileByName(trace_pb2.DESCRIPTOR.name)])
