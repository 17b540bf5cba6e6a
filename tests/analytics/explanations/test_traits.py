import pytest

from fleetlens_analytics.explanations.traits import common_text, template


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("order 12 not found", "order 98,765 not found"),
        ("no key 'sku_a'", "no key 'b'"),
        ("GET https://a.example/x?id=1 failed", "GET https://b.example/ failed"),
        ("cannot open /tmp/a.txt", "cannot  open\n/var/b"),
        ("job 550e8400-e29b-41d4-a716-446655440000 died", "job a1b2 died"),
    ],
)
def test_messages_that_differ_only_in_their_values_share_a_template(one, other):
    assert template(one) == template(other)


def test_messages_with_other_words_do_not():
    assert template("order 12 not found") != template("order 12 is locked")


def test_the_text_that_is_shown_keeps_the_values_that_never_vary():
    assert common_text(["HTTP 422 for order 1", "HTTP 422 for order 27"]) == "HTTP 422 for order {…}"


def test_a_huge_message_gives_a_short_template():
    assert len(template("word " * 10**6)) <= 201
