from datetime import timedelta

import pytest

from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings.load import load_settings

CONTRACT = """
clickhouse: {url: null}
sampling: {baseline_rate: 0.05, settle: 30s, idle_timeout: 30m, hot_window: 6h}
dimensions: {plan: customer.plan}
models: {my-model: {context_window: 32768}}
alerts:
  destinations:
    - {type: webhook, url: "https://example.com/hook", secret: "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3"}
"""


@pytest.fixture
def load(tmp_path):
    def load_(text, flags=None, encoding="utf-8", **environment):
        (tmp_path / "f.yaml").write_text(text, encoding)
        return load_settings(tmp_path / "f.yaml", flags, environment)

    return load_


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_documented_settings_load(load, encoding):
    settings = load(CONTRACT, encoding=encoding)
    assert settings.sampling.idle_timeout == timedelta(minutes=30)
    assert settings.models["my-model"].context_window == 32768


def test_variables_win_over_the_file_and_flags_over_variables(load):
    settings = load(
        "port: 1\nhost: localhost\nsampling: {settle: 1s, baseline_rate: 0.5}",
        {"port": 3, "host": None},
        FLEETLENS_PORT="2",
        FLEETLENS_SAMPLING__SETTLE="1m30s",
        FLEETLENS_ROLES="[api]",
        FLEETLENS_CLICKHOUSE__PASSWORD="{0123",
    )
    assert (settings.port, settings.host, settings.roles) == (3, "localhost", ["api"])
    assert (settings.sampling.settle.total_seconds(), settings.sampling.baseline_rate) == (90, 0.5)
    assert settings.clickhouse.password.get_secret_value() == "{0123"


@pytest.mark.parametrize(
    ("text", "environment", "message"),
    [
        ("sampling: {baseline: 1}", {}, "sampling.baseline: unknown key"),
        ("", {"FLEETLENS_SAMPLNG__SETTLE": "1s"}, r"from FLEETLENS_SAMPLNG__SETTLE\): unknown key"),
        ("sampling: {settle: soon}", {}, "sampling.settle: 'soon' is not a duration"),
        ("sampling: {baseline_rate: 5}", {}, "baseline_rate: .*less than or equal to 1"),
        ("sampling: {hot_window: 8d}", {}, "retention.steps must be longer"),
        ("sampling: {rules: [{name: a, action: keep, when: {agnt: x}}]}", {}, "rule 'a' tests 'agnt'"),
        ("clickhouse: {url: 'tcp://db:9000'}", {}, "HTTP interface"),
        ("port: 1\n  host: [", {}, "line 2: not valid YAML"),
        ("port: 1\nhost: a\nport: 2", {}, "line 3: .*'port' is given twice"),
        ("- port", {}, "must hold `key: value` pairs"),
    ],
)
def test_a_bad_setting_is_named(load, text, environment, message):
    with pytest.raises(FleetlensError, match=message):
        load(text, **environment)


@pytest.mark.parametrize(
    "text", ["clickhouse: {url: 'http://a:hunter2@db'}", "clickhouse: {password: 'hunter2}"]
)
def test_an_error_does_not_repeat_a_secret(load, text):
    with pytest.raises(FleetlensError) as caught:
        load(text)
    assert "hunter2" not in str(caught.value)
