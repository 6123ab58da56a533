"""Routes return the models that the OpenAPI document describes."""

import json
import re

from handrail.api import resolver, responses, rule_responses  # noqa: F401  # the resolver registers the routes
from handrail.api.routing import ROUTES, build_json_response


def test_routes_declare_a_model_and_a_unique_operation_id():
    assert len({route.operation_id for route in ROUTES}) == len(ROUTES)
    assert all(route.media_type or route.response_model.model_fields for route in ROUTES)


def test_responses_have_only_declared_keys(local_api):
    local_api.request("POST", "/workflows/orders/runs", {"value": 500, "card": "4111"}, id="big", wait=20)
    path_values = {"workflow": "orders", "run_id": "big"}
    checked = set()
    for route in ROUTES:
        if route.method != "GET" or route.media_type or set(route.path_parameters) - path_values.keys():
            continue
        reply = local_api.request("GET", re.sub(r"<(\w+)>", lambda match: path_values[match[1]], route.path))
        if reply.status == 200:
            route.response_model.model_validate(reply.json, extra="forbid")
            checked.add(route.operation_id)

    assert {"get_run", "list_runs", "read_timeline", "list_tasks", "get_rules", "get_stats"} <= checked


def test_table_status_of_another_release_is_served_unchanged():
    status = {"workflow": "orders", "router": "route", "deployed": "a", "table": "a", "refresh": 0.5}
    status |= {"published": None, "canary": None, "last": None}  # format 1 has no "revision"

    for sent in (status, status | {"added_later": 1}):
        assert json.loads(build_json_response(rule_responses.TableStatus(**sent)).body) == sent
