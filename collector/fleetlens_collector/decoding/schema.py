"""Adapts the OTLP message types so that the `ptars` library can decode them straight into Arrow.

Arrow has no recursive types. So this module copies the official descriptors and declares each recursive
field as bytes, which has the same wire format as a nested message. Resources and scopes are declared as
bytes too, because most requests repeat them and only the distinct ones need decoding.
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

# An export request has the same wire format as `TracesData`.
TRACES = trace_pb2.TracesData.DESCRIPTOR.full_name
RESOURCE = resource_pb2.Resource.DESCRIPTOR.full_name
SCOPE = common_pb2.InstrumentationScope.DESCRIPTOR.full_name

_FIELDS_AS_BYTES = {
    ("AnyValue", "array_value"),
    ("AnyValue", "kvlist_value"),
    ("Resource", "entity_refs"),
    ("ResourceSpans", "resource"),
    ("ScopeSpans", "scope"),
}


def to_arrow(message: str, payloads: Sequence[bytes]) -> pa.StructArray:
    """Decode each payload into one element. `message` is the full name of the protobuf type."""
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
                if (message.name, field.name) in _FIELDS_AS_BYTES:
                    field.type = FieldDescriptorProto.TYPE_BYTES
                    field.ClearField("type_name")
        descriptors.Add(file)
    return descriptors, HandlerPool([descriptors.FindFileByName(trace_pb2.DESCRIPTOR.name)])
