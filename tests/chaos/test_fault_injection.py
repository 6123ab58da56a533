"""One fault at each request in turn: the run must end as the clean run did."""

import pytest

from tests.chaos.fault_runs import run_with_faults
from tests.chaos.harnesses import (
    CRASHES,
    ERRORS,
    RESENT,
    AwsHarness,
    LocalHarness,
)
from tests.chaos.sampling import IS_FULL_RUN, create_rng
from tests.chaos.scenarios import SCENARIOS


@pytest.mark.parametrize("name", SCENARIOS)
def test_sqlite_run_survives_a_fault_at_each_request(name, tmp_path, monkeypatch, record_property):
    harness = LocalHarness(tmp_path, SCENARIOS[name].workflow(name), monkeypatch)
    for fault in (*CRASHES, *ERRORS):
        record_property(
            f"on SQLite: {fault}", run_with_faults(harness, name, fault, None if IS_FULL_RUN else 2)
        )


@pytest.mark.parametrize("fault", CRASHES)
@pytest.mark.parametrize(
    "name", SCENARIOS if IS_FULL_RUN else create_rng("crash").sample(sorted(SCENARIOS), 1)
)
def test_aws_run_survives_a_crash_at_each_request(name, fault, aws_engine, monkeypatch, record_property):
    harness = AwsHarness(aws_engine, SCENARIOS[name].workflow(name), monkeypatch)
    record_property(f"on AWS: {fault}", run_with_faults(harness, name, fault, None if IS_FULL_RUN else 2))


@pytest.mark.parametrize(
    "name", SCENARIOS if IS_FULL_RUN else create_rng("error").sample(sorted(SCENARIOS), 1)
)
def test_aws_run_survives_throttling_and_lost_replies(name, aws_engine, monkeypatch, record_property):
    harness = AwsHarness(aws_engine, SCENARIOS[name].workflow(name), monkeypatch)
    for fault in (*ERRORS, RESENT):
        record_property(f"on AWS: {fault}", run_with_faults(harness, name, fault, 3 if IS_FULL_RUN else 1))
