from prometheus_client import REGISTRY

from fleetlens.runtime.reloader import Reloader


def reload_failed():
    return REGISTRY.get_sample_value("fleetlens_settings_reload_failed")


def test_a_changed_file_is_applied_once_it_is_stable_and_a_bad_file_is_ignored(tmp_path, caplog):
    (config := tmp_path / "fleetlens.yaml").write_text("{}")
    applied = []
    reloader = Reloader(config, applied.append)

    config.write_text("sampling: {rules: [{name: all}]}")
    for _ in range(2):
        reloader.tick()
    assert (applied, reload_failed()) == ([], 1)
    assert "Keeping the earlier sampling rules" in caplog.text

    config.write_text("sampling: {rules: [{name: all, action: keep}]}")
    reloader.tick()
    assert applied == []
    for _ in range(2):
        reloader.tick()
    assert ([sampling.rules[0].name for sampling in applied], reload_failed()) == (["all"], 0)
