import json

from handrail import LocalEngine
from handrail.engines.stats import stats
from tests.chaos.samples import SAMPLE_DIRECTORY, read_sample


def test_stats_derives_pattern_metrics_from_format_1_records(tmp_path):
    store_data, _ = read_sample(SAMPLE_DIRECTORY / "0.1.0-patterns.sqlite.xz")
    (tmp_path / "runs.db").write_bytes(store_data)

    with LocalEngine(tmp_path / "runs.db") as engine:
        report = json.dumps(stats(engine.store))

    assert [key for key in ("routes", "tiers", "iterations", "stopped") if f'"{key}":' not in report] == []


def test_stats_and_lists_cover_every_format_1_run(tmp_path):
    store_data, contents = read_sample(SAMPLE_DIRECTORY / "0.1.0-patterns.sqlite.xz")
    (tmp_path / "runs.db").write_bytes(store_data)

    with LocalEngine(tmp_path / "runs.db") as engine:
        runs = engine.runs(details=True, limit=1000)
        assert [stats(engine.store)["runs"] for _ in range(2)] == [len(runs)] * 2

    assert len(runs) >= len(contents["runs"])
    assert [run.id for run in runs if run.details.is_damaged] == []
    assert all(run.details.error for run in runs if run.status == "failed")
