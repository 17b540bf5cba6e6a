import random
import tracemalloc
import zlib

import pytest

from fleetlens_collector.otlp.compression import decompress
from fleetlens_collector.otlp.errors import MalformedError, TooLargeError, UnsupportedError
from tests.support.encodings import COMPRESSORS

DATA = random.Random(0).randbytes(300_000) + b"span" * 100_000
each_encoding = pytest.mark.parametrize("encoding", COMPRESSORS)


@each_encoding
def test_a_body_that_just_fits_is_read_and_one_byte_more_is_refused(encoding):
    body = COMPRESSORS[encoding](DATA)
    assert decompress(encoding, body, len(DATA)) == DATA
    with pytest.raises(TooLargeError):
        decompress(encoding, body, len(DATA) - 1)


@each_encoding
def test_a_bomb_is_refused_without_being_expanded(encoding):
    body = COMPRESSORS[encoding](bytes(20_000_000))
    tracemalloc.start()
    try:
        with pytest.raises(TooLargeError):
            decompress(encoding, body, 1_000_000)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@each_encoding
def test_a_body_cut_short_is_refused(encoding):
    with pytest.raises(MalformedError, match=encoding):
        decompress(encoding, COMPRESSORS[encoding](DATA)[:-2], len(DATA))


@pytest.mark.parametrize("encoding", ["gzip", "zstd", "lz4", "x-snappy-framed"])
def test_every_frame_of_a_body_is_read(encoding):
    compress = COMPRESSORS[encoding]
    assert decompress(encoding, compress(DATA) + compress(b"more"), 2**20) == DATA + b"more"


def test_mislabelled_forms_that_real_senders_use_are_read():
    assert decompress("snappy", COMPRESSORS["x-snappy-framed"](DATA), len(DATA)) == DATA
    assert decompress("deflate", zlib.compress(DATA, wbits=-15), len(DATA)) == DATA


def test_an_unknown_compression_is_refused_with_the_known_ones():
    with pytest.raises(UnsupportedError, match="gzip, zstd"):
        decompress("br", b"x", 10)
