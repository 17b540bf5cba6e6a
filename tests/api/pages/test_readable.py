"""How a span's values are laid out."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetlens_api.pages.readable import readable


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        (
            "{'ok': True, 'ids': (1,), 'note': None}",
            '{\n  "ok": true,\n  "ids": [\n    1\n  ],\n  "note": null\n}',
        ),
        (
            '{"code": "a = 1\\nprint(\\"a\\")", "more": []}',
            '{\n  "code": "a = 1\n    print("a")",\n  "more": []\n}',
        ),
        ("Calling tools:\n[{'name': 'find'}]", 'Calling tools:\n[\n  {\n    "name": "find"\n  }\n]'),
        ("Message(role=<Role.USER: 1>, text='one\\ntwo')", "Message(role=<Role.USER: 1>, text='one\ntwo')"),
        ('[{"text": "cut\\nsho', '[{"text": "cut\nsho'),
    ],
)
def test_serialised_values_are_indented_and_get_their_line_breaks_back(sent, shown):
    assert readable(sent) == shown


@pytest.mark.parametrize(
    "text", [r"Saved to C:\new\table", r'print("a\nb")', "[1] and [2]", "{'a': open('f')}", "1.10", ""]
)
def test_other_text_is_unchanged(text):
    assert readable(text) == text


def test_a_large_or_deep_value_is_cut_and_says_so():
    assert readable(list(range(10**5))).endswith("[The rest is in the export]")
    assert readable("x" * 10**6) == "x" * 20_000 + "\n[The rest is in the export]"
    assert "nested too deeply" in readable("[" * 100 + "]" * 100)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text("[]{}()'\":,\\nxu01 \n\0", max_size=20))
def test_any_text_can_be_shown(middle):
    assert readable(f"['{middle}']").startswith("[")
