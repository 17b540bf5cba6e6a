import pytest

from testkit.api import api_client
from testkit.server import eventually


def test_replacing_a_token_signs_out_the_browsers_that_used_it(open_store, tmp_path):
    (path := tmp_path / "token").write_text("a1" * 16)
    api = api_client(*open_store(access={"tokens": [{"scopes": ["read"], "file": path}]}))
    api.post("/sign-in", data={"token": "a1" * 16, "next": "/metrics"})
    assert api.get("/metrics").status_code == 200
    path.write_text("b2" * 16)
    eventually(lambda: api.get("/metrics", follow_redirects=False).status_code == 401, seconds=15)
    assert api.get("/metrics", headers={"Authorization": f"Bearer {'a1' * 16}"}).status_code == 401
    api.post("/sign-in", data={"token": "b2" * 16, "next": "/metrics"})
    assert api.get("/metrics").status_code == 200


@pytest.mark.parametrize(("allowed_hosts", "foreign"), [([], 200), (["lens.test"], 403)])
def test_a_port_on_the_network_checks_the_host_once_names_are_listed(open_store, allowed_hosts, foreign):
    access = {"allow_anonymous": True, "allowed_hosts": allowed_hosts}
    api = api_client(*open_store(host="0.0.0.0", access=access))

    def statuses(*hosts):
        return {api.get("/metrics", headers={"Host": host}).status_code for host in hosts}

    assert statuses("lens.test:8420", "localhost", "192.0.2.7:8420", "[2001:db8::7]:8420") == {200}
    assert statuses("fleetlens:8420", "fleetlens.tracing.svc", "fleetlens.tracing.svc.cluster.local.") == {
        200
    }
    assert statuses("other.test", "other.test.", "192.0.2.7.other.test", "a.svc.other.test") == {foreign}
