import json
import random

import pytest

from fleetlens_core.phrases import excerpt, fold, forms_of, unescape


def finds(phrase, stored):
    return any(form in fold(unescape(stored)) for form in forms_of(phrase))


@pytest.mark.parametrize(
    ("phrase", "stored"),
    [
        ("STRASSE", "Straße"),
        ("ΟΔΟΣ", "οδος"),
        ("istanbul", "İSTANBUL"),
        ("café", "cafe\u0301"),
        ("two words", "two\n   words"),
        ('"id": 7', '{"id":7}'),
        ("it's\n\"here", repr({"text": 'it\'s\n"here"'})),
        ("café", json.dumps({"text": "a café that was cut"})[:25]),
        ("café", "Error 400: " + json.dumps({"text": "café"})),
        (r"caf\u00e9 \"x\"", json.dumps(['café "x"'])),
        ("new", r"C:\new"),
    ],
)
def test_a_phrase_is_found_however_it_is_written(phrase, stored):
    assert finds(phrase, stored)


def test_an_escape_is_not_mistaken_for_a_letter():
    assert not finds("nice", json.dumps(["on\nice"]))
    assert not finds("on ice", json.dumps([r"on\nice"]))


def test_any_part_of_a_text_is_found_at_any_depth_of_json():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("anrtu0é退😀Ж%_\\\\\"'/ \n", k=12))
        start = rng.randrange(10)
        phrase, stored = text[start : rng.randrange(start + 1, 13)], text
        for _ in range(rng.randrange(4)):
            stored = json.dumps({"k": stored}, ensure_ascii=rng.random() < 0.5)
        # Only quotes and spaces at the ends of a text could belong to the JSON around it.
        if phrase.strip() and not (text[0] == text[-1] == '"' or (text[0] == '"' and '"' not in text[1:])):
            assert finds(phrase, stored), (phrase, stored)


def test_an_excerpt_keeps_the_original_spelling():
    assert excerpt("In der Großen\n Straße 5, Berlin", fold("grossen strasse"), 4) == (
        "…der ",
        "Großen\n Straße",
        " 5, …",
    )
    assert excerpt("abc", "abc", 4) == ("", "abc", "")
    assert excerpt("abc", "x", 4) is None
