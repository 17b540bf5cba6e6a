import json
import random
import string
import uuid

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetlens_collector.digests import Digester, exact_hash
from fleetlens_core.model.digest import Digest, similarity
from fleetlens_core.settings import Settings

DIGESTER = Digester(Settings())
BASE62 = string.ascii_letters + string.digits


def clock(r):
    return f"{r.randrange(24):02}:{r.randrange(60):02}:{r.randrange(60):02}"


PER_CALL = {
    "uuid": lambda r: f"({uuid.UUID(int=r.getrandbits(128))})",
    "upper-case uuid": lambda r: str(uuid.UUID(int=r.getrandbits(128))).upper(),
    "hex": lambda r: r.randbytes(16).hex(),
    "short labelled hex": lambda r: f"(request {r.randbytes(4).hex()})",
    "labelled letters": lambda r: "request_id=" + "".join(r.choices(string.ascii_lowercase, k=8)),
    "labelled mixed case": lambda r: "trace: " + "".join(r.choices(BASE62, k=12)),
    "short prefixed hex": lambda r: f"(req-{r.randbytes(3).hex()})",
    "python": lambda r: f"datetime.datetime(2026, 3, 4, 9, {r.randrange(60)}, 7, {r.randrange(10**6)})",
    "counter": lambda r: f"X-Request-Id: {r.randrange(10**5)}",
    "prefixed base 62": lambda r: "req_" + "".join(r.choices(BASE62, k=24)),
    "ulid": lambda r: "01J" + "".join(r.choices("0123456789ABCDEFGHJKMNPQRSTVWXYZ", k=23)),
    "iso": lambda r: f"2026-03-{r.randrange(1, 29):02}T{clock(r)}.{r.randrange(10**6):06}+02:00",
    "log": lambda r: f"[2026/03/04 {clock(r)},{r.randrange(1000):03}]",
    "http date": lambda r: f"Tue, 03 Mar 2026 {clock(r)} GMT",
    "ctime": lambda r: f"Tue Mar  3 {clock(r)} 2026",
    "us": lambda r: f"3/4/2026 {r.randrange(1, 13)}:{r.randrange(60):02} PM",
    "compact": lambda r: f"20260304T{clock(r).replace(':', '')}Z",
    "epoch seconds": lambda r: f"at {1_790_000_000 + r.random() * 1000}",
    "epoch nanoseconds": lambda r: f"at={1_790_000_000 * 10**9 + r.randrange(10**12)}",
    "duration": lambda r: f"in {r.random() * 20:.2f}s",
    "duration field": lambda r: json.dumps({"elapsed_ms": r.randrange(2000)}),
    "address": lambda r: f"<Lock at 0x7f{r.randbytes(5).hex()}>",
    "attempt": lambda r: f"attempt {r.randrange(30)}",
}


@pytest.mark.parametrize("kind", PER_CALL)
@pytest.mark.parametrize(
    "body", ["The shelf is empty.", "A long report. " * 40, "A huge log\n" * 2000], ids=len
)
def test_results_that_differ_only_in_a_per_call_value_are_equal(kind, body):
    rng = random.Random(1)
    results = [
        f"{PER_CALL[kind](rng)} {body} {PER_CALL[kind](rng)}" for _ in range(50 if len(body) < 1000 else 10)
    ]
    assert len({DIGESTER.result(result).fingerprint for result in results}) == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Page 1: A-1001", "Page 1: A-1002"),
        ("3 failed", "2 failed"),
        ("progress 40%", "progress 41%"),
        ("departs 14:10", "departs 15:10"),
        ("due 2026-03-04", "due 2026-03-05"),
        ("x = -1", "x = 1"),
        ("order 48213977", "order 48213978"),
        ("approved REQ-100200", "approved REQ-100201"),
        ("request denied", "request granted"),
        ("uses utf8Decoder", "uses utf16Decoder"),
        (str(uuid.UUID(int=2**100)), str(uuid.UUID(int=2**101))),
        ([str(uuid.uuid5(uuid.NAMESPACE_DNS, f"{n}")) for n in range(6)] + ["end"],
         [str(uuid.uuid5(uuid.NAMESPACE_URL, f"{n}")) for n in range(6)] + ["end"]),
        ("a" * 9000 + "1" + "a" * 9000, "a" * 9000 + "2" + "a" * 9000),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_results_that_say_different_things_differ(one, other):
    assert DIGESTER.result(one).fingerprint != DIGESTER.result(other).fingerprint


def test_json_is_the_same_however_it_is_written():
    forms = [{"a": 1, "b": "é"}, '{"b": "\\u00e9", "a": 1}', '{\n "a":1,"b":"é"}']
    assert len({DIGESTER.result(form).fingerprint for form in forms}) == 1
    assert len({DIGESTER.arguments(form, "search").fingerprint for form in forms}) == 1


def test_ids_and_dates_in_arguments_count_but_an_idempotency_key_does_not():
    def fingerprint(**arguments):
        return DIGESTER.arguments(arguments, "charge").fingerprint

    assert fingerprint(id=str(uuid.UUID(int=1))) != fingerprint(id=str(uuid.UUID(int=2)))
    assert fingerprint(day="2026-03-04T00:00:00Z") != fingerprint(day="2026-03-05T00:00:00Z")
    assert fingerprint(order=1, idempotency_key="a") == fingerprint(order=1, idempotency_key="b")


def test_stored_hashes_never_change():
    assert exact_hash("fleet") == 677375866617019
    assert DIGESTER.text("fleet of agents").sketch == b"\x95\x96\xa0^"


@pytest.mark.parametrize("words", [20, 400])
def test_sketches_estimate_the_share_of_words_in_common(words):
    one, other = (" ".join(f"w{n}" for n in range(start, start + words)) for start in (0, words // 2))
    assert similarity(DIGESTER.text(one), DIGESTER.text(other)) == pytest.approx(1 / 3, abs=0.15)
    assert similarity(DIGESTER.text(one), DIGESTER.text("nothing alike here")) == 0


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.recursive(st.text(st.characters()) | st.floats() | st.integers(), st.lists, max_leaves=4))
def test_any_value_has_a_digest_that_can_be_stored(value):
    for digest in (DIGESTER.result(value), DIGESTER.arguments({"a": value}, "t"), DIGESTER.text(str(value))):
        assert msgspec.json.decode(msgspec.json.encode(digest), type=Digest) == digest


@pytest.mark.parametrize("unit", ["1", "a1-", "[", "pytest ", "\ud800", "request ", " "], ids=ascii)
def test_a_huge_repetitive_text_has_a_small_digest(unit):
    text = unit * 300_000
    for digest in (DIGESTER.result(text), DIGESTER.arguments(text, "bash"), DIGESTER.text(text)):
        assert digest.chars == len(text)
        assert len(msgspec.json.encode(digest)) < 300
