import pytest

from fleetlens_core.settings.access import Scope
from testkit.api import api_client


@pytest.fixture
def api(open_store):
    """An API client with an empty store. The store is `api.store`."""
    settings, store = open_store(dimensions={"plan": "customer.plan"})
    client = api_client(settings, store)
    client.store = store
    return client


@pytest.fixture
def tokens(tmp_path):
    """The `access` settings with one token for each scope. Each token's text is the name of its scope."""
    for scope in Scope:
        (tmp_path / scope).write_text(f"{scope}\n")
    return {"tokens": [{"file": tmp_path / scope, "scopes": [scope]} for scope in Scope]}
