from functools import partial

import pytest

from handrail.engines.swarms import Swarms
from handrail.testing import skip_time
from tests.support.cli import invoke
from tests.support.feeds import ACME, Feed, build_watch_workflow
from tests.support.swarms import Count, Counting, Job, build_census_workflow


@pytest.fixture
def swarm(local_engine):
    return partial(invoke, "swarm", "--store", str(local_engine.store.path))


def test_suggested_deadline_is_the_slowest_p95_plus_20_percent(local_engine, swarm):
    seconds = iter([*range(1, 20), 29])

    def count_region(job: Job) -> Count:
        skip_time(next(seconds) if job.region == "apac" else 0)
        return Count(region=job.region, total=0)

    workflow = build_census_workflow(count_region, concurrency=1)
    for _ in range(20):
        local_engine.run(workflow, ["emea", "apac"])

    [found] = swarm("deadline", "census", "--json").json

    assert (found["partition"], found["joins"], found["at_least"]) == ("apac", 20, False)
    assert found["deadline"] == pytest.approx(19 * 1.2, abs=1)
    assert swarm("deadline", "nothing").code == 2


def test_swarm_commands_accept_a_workflow_file(local_engine, swarm, tmp_path):
    file = tmp_path / "counted.py"
    file.write_text(
        "from tests.support.swarms import Counting, build_census_workflow\n\n"
        "counted = build_census_workflow(Counting())\n"
    )
    local_engine.run(build_census_workflow(Counting()), ["emea"])

    assert swarm("deadline", f"{file}:counted", "--json").json[0]["partition"] == "emea"


def test_timed_out_partition_reports_a_lower_bound(local_engine, swarm):
    assert (
        swarm("register", "far", "--capability", "count", "--serves", "region=apac", "--external").code == 0
    )
    local_engine.run(
        build_census_workflow(Counting(), capability="count", timeout=30, minimum=0), ["apac"], run_id="r"
    )
    assert swarm("agents", "--json").json[0]["busy"] == 1
    assert swarm("branches", "r", "--json").json == [
        {"correlation_id": Swarms(local_engine).tasks("far")[0].correlation_id, "status": "waiting"}
    ]
    skip_time(500)
    local_engine.sweep()

    assert "swarm: at least 36 s" in swarm("deadline", "census").out


def test_agents_command_validates_registration_and_removal(swarm):
    assert "max_concurrent" in swarm("register", "a", "--capability", "c", "--max-concurrent", "501").err
    assert swarm("register", "alpha", "--capability", "c").code == 0
    assert 'Did you mean "alpha"' in swarm("unregister", "alpah").err
    assert swarm("unregister", "alpha").code == 0
    assert swarm("agents", "--json").json == []


def test_feedback_command_reads_a_file(local_engine, swarm, tmp_path):
    local_engine.run(build_watch_workflow({"news": Feed(outlook="up")}), ACME, run_id="r")
    (tmp_path / "actual.yaml").write_text("outlook: up\n")

    assert swarm("feedback", "r", str(tmp_path / "actual.yaml"), "--json").json == {"news": 9 / 11}
