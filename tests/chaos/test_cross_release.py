"""Runs that the released functions started are finished through today's API function, without an upgrade."""

import pytest

from handrail.cdk import Api, Jwt
from handrail.engines.verification import verify_run
from tests.api.clients import ISSUER, Client, connect_through_gateway
from tests.chaos.released_stack import deploy_released_stack
from tests.chaos.sample_workflows import IBAN, WORKFLOWS
from tests.chaos.samples import SCENARIOS

RUN_IDS = ["private", "swarm", "agent", "events", "state_machine", "handover", "compensation"]


def add_api(workflows):
    api = Api(workflows.stack, "Api", workflows=workflows, jwt=Jwt(ISSUER, "handrail", client_id="console"))
    api.grant("manager", "read", "start", "approve", "operate", "reveal")


@pytest.fixture
def api(aws_engine, tmp_path):
    """Today's API, on a stack that was updated after the release had started the runs in `RUN_IDS`."""
    with deploy_released_stack(aws_engine, tmp_path, RUN_IDS, ISSUER):
        released_api = Client(connect_through_gateway(aws_engine)).as_user("clerk-1", "clerk")
        for run_id in RUN_IDS:
            response = released_api.post(f"/workflows/{run_id}/runs", SCENARIOS[run_id].input, id=run_id)
            assert response.status == 202, response.json
        aws_engine.extras = add_api
        aws_engine.deploy(*(WORKFLOWS[name] for name in RUN_IDS))
        yield Client(connect_through_gateway(aws_engine)).as_user("manager-1", "manager")


def test_api_finishes_runs_through_the_released_control_function(api, aws_engine):
    def post_and_wait(path, body=None, client=api, **options):
        response = client.post(path, body, **options)
        assert response.status < 300, (path, response.json)
        return aws_engine.wait(response.json["id"])

    def get_task_path(run_id):
        return f"/tasks/{aws_engine.tasks(run_id=run_id)[0].id}"

    for run_id in RUN_IDS:
        assert aws_engine.wait(run_id).status == SCENARIOS[run_id].stored_status
        assert api.get(f"/runs/{run_id}/definition").status == 200
    assert {task["run_id"] for task in api.get("/tasks").json["items"]} >= {"private", "swarm", "agent"}

    task_path = get_task_path("private")
    form = api.get(task_path)
    assert form.status == 200
    assert IBAN.encode() not in form.content
    assert IBAN.encode() in api.get(task_path, reveal="true").content
    assert api.post(f"{task_path}/approve", {"edits": {"amount": "many"}}).status == 422
    post_and_wait(f"{task_path}/approve", {"comment": "checked"}, api.as_user("manager-2", "manager"))

    assert post_and_wait("/runs/events/pause").status == "paused"
    assert post_and_wait("/runs/events/resume").status == "waiting"
    post_and_wait("/runs/events/events", {"event": "go", "payload": 21})
    assert api.get("/runs/state_machine/events").json["items"] == ["push"]
    for event in ("push", "swing"):
        post_and_wait("/runs/state_machine/events", {"event": event}, headers={"idempotency-key": event})
    post_and_wait(f"{get_task_path('handover')}/supply", {"value": 7})
    for run_id in ("private", "swarm", "agent", "events"):
        while aws_engine.tasks(run_id=run_id):
            post_and_wait(f"{get_task_path(run_id)}/approve")
    post_and_wait("/runs/compensation/cancel", {"reason": "out of stock"})

    runs = {run_id: api.get(f"/runs/{run_id}", reveal="true").json for run_id in RUN_IDS}
    assert {run_id: run["output"] for run_id, run in runs.items()} == {
        run_id: SCENARIOS[run_id].output for run_id in RUN_IDS
    }
    assert (runs["compensation"]["status"], runs["compensation"]["compensated"]) == ("cancelled", True)
    assert all(verify_run(aws_engine.store, run_id).ok for run_id in RUN_IDS)
    step_invocations = [each for each in aws_engine.lambdas.invocations if "cursor" in each.event]
    assert {"RELEASED_HANDLER" in each.function.environment for each in step_invocations} == {True}

    fork = post_and_wait("/runs/handover/fork", {"step": "double_number", "value": 4})
    assert fork.output == 8
