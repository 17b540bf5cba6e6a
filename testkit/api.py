"""A client that calls the API in the same process."""

from fastapi.testclient import TestClient

from fleetlens_api.app import create_app
from fleetlens_collector.redaction import Redactor


def api_client(source, store=None, *, token=None, ready=lambda: None):
    """Call as `api_client(fleet)` or `api_client(settings, store)`."""
    settings, store = (source.settings, source.store) if store is None else (source, store)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    app = create_app(settings, store, ready=ready, redact=Redactor(settings).scores)
    return TestClient(app, base_url="http://localhost", headers=headers)


def every_item(client, path, **params):
    """Return the items from every page of a list."""
    items = []
    while True:
        response = client.get(path, params=params)
        assert response.status_code == 200, response.text
        items += response.json()["items"]
        params["cursor"] = response.json()["next"]
        if params["cursor"] is None:
            return items
