import json

import pyarrow as pa
import pytest

from fleetlens_collector.redaction.scrubber import Scrubber
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.load import load_settings
from fleetlens_core.settings.redaction import RedactionSettings

BODY = "Zq7" * 12  # invented, and joined to its prefix here so that no scanner takes it for a real key
KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n{BODY}==\n-----END RSA PRIVATE KEY-----"
PREFIXES = ["sk-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "xoxb-", "AIza", "hf_", "glpat-"]
EVERYTHING = {"emails": True, "card_numbers": True}


def scrub(text, max_bytes=10_000, **settings):
    return Scrubber(RedactionSettings(**settings)).scrub(pa.array([text]), max_bytes)[0].as_py()


CASES = [
    *((prefix + BODY, "[REDACTED]") for prefix in PREFIXES),
    ("AKIA" + "Q7" * 8, "[REDACTED]"),
    (f"eyJ{BODY}.eyJ{BODY}.{BODY}", "[REDACTED]"),
    (KEY, "[REDACTED]"),
    (f"curl -H 'X: Bearer {BODY}'", "curl -H 'X: Bearer [REDACTED]'"),
    ("Authorization: Basic dTpw", "Authorization: Basic [REDACTED]"),
    ("postgres://app:p@ss@db:5432/shop", "postgres://app:[REDACTED]@db:5432/shop"),
    (f"https://x.test/a?sig={BODY}&page=2", "https://x.test/a?sig=[REDACTED]&page=2"),
    ('{"password": "correct horse", "user": "ann"}', '{"password": "[REDACTED]", "user": "ann"}'),
    ("{'apiKey': 'abc', 'n': 1}", "{'apiKey': '[REDACTED]', 'n': 1}"),
    ("AWS_SECRET_ACCESS_KEY=ab/cd+ef next", "AWS_SECRET_ACCESS_KEY=[REDACTED] next"),
    ('password   = "hunter"', 'password   = "[REDACTED]"'),
    (f'export DEPLOY_TOKEN="{BODY}"', 'export DEPLOY_TOKEN="[REDACTED]"'),
    (f'{{"token": "{BODY}"}}', '{"token": "[REDACTED]"}'),
    ('{"Cookie": "sid=ab12; theme=dark", "n": 1}', '{"Cookie": "[REDACTED]", "n": 1}'),
    ("password: hunter2", "password: [REDACTED]"),
    ("zoë.b+x@mail.example.org", "[REDACTED]"),
    ("4111 1111 1111 1111 123", "[REDACTED] 123"),
    ("4111-1111-1111-1111,5500005555555559", "[REDACTED],[REDACTED]"),
    ("3782 822463 10005", "[REDACTED]"),
]


@pytest.mark.parametrize(("sent", "stored"), CASES)
def test_a_secret_is_replaced_at_any_depth_of_json_and_the_json_survives(sent, stored):
    sent, stored = f"before\n{sent}\nafter", f"before\n{stored}\nafter"
    for _ in range(3):
        assert scrub(sent, **EVERYTHING) == stored
        sent, stored = (json.dumps({"text": each}, ensure_ascii=False) for each in (sent, stored))


@pytest.mark.parametrize(
    "text",
    [
        "risk-assessment-for-the-quarterly-report",
        '{"max_tokens": 1024, "input_tokens": "25", "next_page_token": "abc"}',
        '{"password": null, "api_key": {"type": "string"}}',
        '["Enter your password: ", "Thanks"]',
        "Password: required. The secret: practise. Basic responsibilities of the bearer follow.",
        "http://localhost:8080/users/ann",
        "4111 1111 1111 1112 fails the check",
        "0.4111111111111111 at 1767225600000000007 in id-a4111111111111111",
        "react@18.2.0",
        f'{{"token": "the", "next_page_token": "{BODY}", "cookie": "oatmeal"}}',
    ],
)
def test_text_that_only_resembles_a_secret_is_left_alone(text):
    assert scrub(text, **EVERYTHING) == text


def test_addresses_and_cards_are_kept_by_default_and_secret_rules_can_be_turned_off():
    text = "ann@example.org 4111111111111111"
    assert scrub(text) == text
    assert scrub(f"sk-{BODY}", secrets=False) == f"sk-{BODY}"


def test_a_users_pattern_replaces_all_that_it_matches():
    assert scrub("EMP-12 and emp-345", patterns=[r"(?i)(emp)-\d+"]) == "[REDACTED] and [REDACTED]"


def test_truncation_splits_no_character_and_leaves_no_part_of_a_secret():
    assert scrub("é" * 10, 5) == "éé…[cut from 20 bytes]"
    assert scrub(f"key sk-{BODY} and more", 14) == "key [REDACTED]…[cut from 23 bytes]"


@pytest.mark.parametrize(
    ("pattern", "cause"), [("hush(", "unclosed group"), ("(?<=hush)x", "look-around"), ("(hush)*", "empty")]
)
def test_a_bad_pattern_stops_start_up_and_is_named_by_position(pattern, cause):
    with pytest.raises(FleetlensError, match=rf"redaction\.patterns\.1: .*{cause}") as raised:
        load_settings(flags={"redaction": {"patterns": ["fine", pattern]}}, environment={})
    assert "hush" not in str(raised.value)
