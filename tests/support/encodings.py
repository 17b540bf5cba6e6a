"""The compressions and encodings in which senders deliver a request, and random damage to them."""

import base64
import gzip
import zlib

import cramjam
import lz4.frame
from google.protobuf.json_format import MessageToDict

from fleetlens_collector.otlp.compression import zstd

COMPRESSORS = {
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "deflate": zlib.compress,
    "zstd": zstd.compress,
    "lz4": lz4.frame.compress,
    "snappy": lambda data: bytes(cramjam.snappy.compress_raw(data)),
    "x-snappy-framed": lambda data: bytes(cramjam.snappy.compress(data)),
}


def otlp_json(request, spell_id=bytes.hex):
    """Return the request as the OTLP/JSON specification asks: hex ids and numbered enums."""

    def respell(value):
        if isinstance(value, list):
            return [respell(each) for each in value]
        if not isinstance(value, dict):
            return value
        return {
            key: spell_id(base64.b64decode(each)) if key.endswith("Id") else respell(each)
            for key, each in value.items()
        }

    return respell(MessageToDict(request, use_integers_for_enums=True))


def length_prefixed(*messages):
    return b"".join(len(message).to_bytes(4) + message for message in messages)


def mutate(rng, data):
    """Return the data with one to three random deletions, changed bytes, insertions or repeats."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 8, 50])
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = rng.randbytes(size)
            case 3:
                data[at:at] = data[at : at + size] * rng.choice([1, 200])
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)
