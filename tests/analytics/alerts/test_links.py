import pytest

from fleetlens_analytics.alerts.links import base_url
from fleetlens_core.settings import Settings


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({"host": "0.0.0.0"}, "http://127.0.0.1:8420"),
        ({"host": "::", "port": 81}, "http://[::1]:81"),
        (
            {"host": "0.0.0.0", "public_url": "https://fleetlens.example.com/"},
            "https://fleetlens.example.com",
        ),
    ],
)
def test_links_name_an_address_that_a_browser_can_open(settings, url):
    assert base_url(Settings(**settings)) == url
