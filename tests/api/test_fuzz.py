"""Requests generated from the OpenAPI document get a documented response, and never a 5xx."""

import os

import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode, checks

from tests.api import shop
from tests.api.clients import START, start_waiting_run

EXAMPLES = int(os.environ.get("HANDRAIL_FUZZ_EXAMPLES", "6"))


def test_api_no_request_causes_a_server_error(local_api, server):
    checks.load_all_checks()
    schema = schemathesis.openapi.from_dict(local_api.get("/openapi.json").json)
    schema.validate()
    local_api.post("/workflows/parcels/runs", {}, id="p", wait=20)
    local_api.post(START, {"value": 13}, id="stuck", wait=20)
    [stuck] = local_api.get("/tasks").json["items"]
    # Without real names, nearly every request would stop at a 404.
    real = {
        "workflow": ["orders"],
        "run_id": ["p", "big"],
        "task_id": [start_waiting_run(local_api).rpartition("/")[2], stuck["id"]],
        "token": [shop.LINKS[-1].rpartition("/")[2]],
    }
    statuses = []

    def send_generated_requests(operation, mode):
        @seed(1)
        @settings(
            max_examples=EXAMPLES,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            turn = len(statuses)
            if turn % 5:
                for name in real.keys() & case.path_parameters.keys():
                    case.path_parameters[name] = real[name][turn % len(real[name])]
                case.headers.pop("Handrail-Role", None)
            if isinstance(case.query.get("wait"), int | float) and case.query["wait"] > 0:
                case.query["wait"] = 0.01
            response = case.call(base_url=server.url, headers=local_api.headers)
            case.validate_response(
                response, checks=[checks.not_a_server_error, checks.response_schema_conformance]
            )
            statuses.append(response.status_code)

        send()

    operations = [found.ok() for found in schema.get_all_operations()]
    for operation in sorted(operations, key=lambda each: (each.method != "get", "cancel" in each.path)):
        for mode in GenerationMode if operation.query or operation.body else [GenerationMode.POSITIVE]:
            send_generated_requests(operation, mode)
    assert {200, 202, 404, 409, 422} <= set(statuses)
