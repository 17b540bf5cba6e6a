import json

from tests.support.receiver import Receiver


def test_a_sample_goes_to_every_destination_and_a_failure_is_named(run_command, tmp_path):
    with Receiver(status=403) as refusing, Receiver() as working:
        destinations = [
            {"type": "slack", "url": f"{refusing.url}/hunter2"},
            {"type": "webhook", "url": working.url, "secret": "...", "min_severity": "critical"},
        ]
        config = tmp_path / "fleetlens.yaml"
        config.write_text(json.dumps({"alerts": {"destinations": destinations}}))
        done = run_command("alerts", "test", "--config", config)

    assert done.stdout.splitlines() == ["slack: HTTP 403 Forbidden", "webhook: delivered (HTTP 200)"]
    assert done.returncode == 2
    assert "hunter2" not in done.stderr
    assert [request.json["type"] for request in working.requests] == ["incident.test"]
