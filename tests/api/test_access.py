"""Access is denied by default, and each permission covers only its own routes and workflows."""

import json
import re

import pytest
from aws_cdk import App, Stack
from aws_cdk import aws_iam as iam

from handrail.api import resolver  # noqa: F401  # declares the routes
from handrail.api.access import STAFF_PERMISSIONS
from handrail.api.routing import ROUTES
from handrail.cdk.api import Api, Jwt
from handrail.cdk.workflows import UNBUNDLED, Workflows
from handrail.engines.aws.client import URL_OUTPUT
from handrail.errors import DefinitionError
from tests.api import shop
from tests.api.clients import (
    ISSUER,
    START,
    Client,
    connect_through_gateway,
    list_resources,
    start_waiting_run,
)

QUERY = {"seq": 0, "name": "x.csv", "state": "s", "router": "orders.r"}
BODIES = {"fork_run": {"step": "none"}, "send_event": {"event": "e"}, "supply_task": {"value": 1}}
BODIES |= {"start_conversation": {"workflow": "orders"}, "reply_to_conversation": {"text": "Hi"}}
BODIES["label_text"] = {"label": "a"}
BODIES["retry_tasks"] = BODIES["fail_tasks"] = {"workflow": "orders"}
LISTS = {"list_runs", "list_stats", "list_tasks", "list_workflows", "get_caller", "get_openapi"}
LISTS.add("list_conversations")
RULE_READING = "get_rules download_rules list_publications compare_canary try_rules list_intent_routers "
RULE_READING += "list_texts download_examples "
RULE_READING += "get_examples_status list_examples_publications compare_examples_canary "
CONVERSING = (
    "send_message close_conversation take_over_conversation reply_to_conversation release_conversation "
)
ALLOWED = {
    "start": "start_run start_conversation upload_file",
    "read": RULE_READING
    + "get_conversation stream_run get_run get_definition list_lanes read_journal read_timeline list_events "
    "export_audit verify_audit get_task get_stats count_states list_stays list_backfills get_transcript "
    "list_budgets",
    "send": CONVERSING + "list_events send_event upload_file",
    "operate": CONVERSING
    + "pause_run resume_run cancel_run backfill_run list_events send_event supply_task retry_task "
    "fail_task retry_tasks fail_tasks upload_file",
    "approve": "approve_task reject_task get_task upload_file",
    "publish": RULE_READING
    + "review_rules publish_rules promote_rules roll_back_rules label_text dismiss_text restore_text "
    "check_rules review_examples publish_examples promote_examples roll_back_examples",
    "reveal": "",
}


def iter_routes(client, task):
    parts = {"workflow": "orders", "run_id": "big", "task_id": task.rpartition("/")[2]}
    replies = {}
    for route in sorted(ROUTES, key=lambda route: route.method != "GET"):
        if not route.is_public:
            path, name = (
                re.sub(r"<(\w+)>", lambda found: parts.get(found[1], "x"), route.path),
                route.operation_id,
            )
            query = {
                key: QUERY[key] for key, field in route.query.model_fields.items() if field.is_required()
            }
            replies[name] = client.request(route.method, path, BODIES.get(name), **query)
    return replies


def test_api_rejects_unauthenticated_callers(api):
    task = start_waiting_run(api)
    assert {reply.status for reply in iter_routes(api.as_anonymous(), task).values()} == {401}
    for roles in (["courier"], ["former admin"]):
        replies = iter_routes(api.as_user("stranger-1", *roles), task)
        assert {reply.status for name, reply in replies.items() if name not in LISTS} == {403, 404}
        assert not any(
            b'"orders' in replies[name].content or b"/orders" in replies[name].content for name in LISTS
        )
        assert replies["get_run"].json["detail"] == 'there is no run "big"'
    assert api.get("/runs/big").json["status"] == "waiting"
    assert api.get("/me", headers={"handrail-role": "manager"}).json["cause"] == "role_not_held"
    assert api.as_anonymous().get("/config").json["issuer"] == ISSUER


@pytest.mark.parametrize("permission", STAFF_PERMISSIONS)
def test_permission_allows_only_its_own_routes(local_api, permission):
    replies = iter_routes(local_api.as_user("manager-1", f"may-{permission}"), start_waiting_run(local_api))
    passed = {name for name, reply in replies.items() if reply.status != 403}
    assert passed == {*ALLOWED[permission].split(), *LISTS, "get_workflow"}


def test_chat_permission_allows_no_route_of_another_users_run(local_api):
    replies = iter_routes(local_api.as_user("customer-1", "may-chat"), start_waiting_run(local_api))
    assert {name for name, reply in replies.items() if reply.status not in (403, 404)} == {
        *LISTS,
        "upload_file",
    }


def test_reveal_needs_its_own_permission(local_api):
    task, reader = start_waiting_run(local_api), local_api.as_user("x", "may-read")
    asks = [
        (task, {"reveal": 1}),
        ("/runs/big/journal", {"reveal": 1, "data": 1}),
        ("/runs/big/audit", {"data": 1}),
    ]
    for path, query in asks:
        assert reader.get(path, **query).status == 403
        assert b"4111" in local_api.get(path, **query).content
    assert reader.get("/runs/big", reveal=1).status == 403


def test_start_does_not_expose_another_callers_run(local_api):
    key, (one, other) = {"idempotency-key": "1"}, (local_api.as_user(name, "may-start") for name in "ab")
    assert one.post(START, {"value": 1}, id="r", wait=20).json["output"]["value"] == 1
    assert one.post(START, {"value": 1}, id="r").status == 202
    assert other.post(START, {"value": 1}, id="r").json == other.post(START, {"value": 2}, id="r").json
    assert len({caller.post(START, {"value": 1}, headers=key).json["id"] for caller in (one, other)}) == 2


def test_iam_caller_gets_the_permissions_of_its_role(aws_engine):
    people = "arn:aws:iam::123456789012:role/aws-reserved/sso.amazonaws.com/AWSReservedSSO_Managers_1a"

    def add_api(workflows):
        api = Api(workflows.stack, "Api", workflows=workflows)
        shopfront = iam.Role(workflows.stack, "Shop", assumed_by=iam.ServicePrincipal("ecs.amazonaws.com"))
        api.grant(shopfront, "start", "read", workflows=["orders"])
        api.grant(people, "approve", "start", roles=["manager"])

    aws_engine.extras = add_api
    aws_engine.deploy(*shop.WORKFLOWS)

    def build_assumed_identity(role, session, account="123456789012"):
        identity = {"iam": {"userArn": f"arn:aws:sts::{account}:assumed-role/{role}/{session}"}}
        return Client(connect_through_gateway(aws_engine, lambda headers: identity))

    [(arn, policies)] = [
        (arn, documents) for arn, documents in aws_engine.deployment.policies.items() if "-Shop" in arn
    ]
    assert [each["Action"] for policy in policies.values() for each in policy] == ["execute-api:Invoke"]
    role = arn.rpartition("/")[2]
    shopfront, manager = (
        build_assumed_identity(role, "session-1"),
        build_assumed_identity("AWSReservedSSO_Managers_1a", "manager-2@example.com"),
    )
    task = start_waiting_run(shopfront)
    assert shopfront.get("/me").json == {"id": arn, "roles": [], "permissions": {"orders": ["start", "read"]}}
    assert build_assumed_identity(role, "session-1", account="999999999999").get("/runs/big").status == 404
    assert manager.post("/workflows/parcels/runs", {}, id="p", wait=20).status == 202
    assert shopfront.get("/runs/p").status == 404
    assert shopfront.post(f"{task}/approve").status == 403
    assert manager.post(f"{task}/approve", wait=20).json["status"] == "completed"
    assert "manager-2@example.com" in [row["actor"] for row in shopfront.get("/runs/big/audit").json["items"]]
    guarded = [
        each for each in list_resources(aws_engine, "ApiGatewayV2::Route") if "AuthorizationType" in each
    ]
    assert [(each["RouteKey"], each["AuthorizationType"]) for each in guarded] == [
        ("ANY /{path+}", "AWS_IAM")
    ]


def test_api_stack_throttles_sets_its_url_and_logs_no_token(aws_api, aws_engine, caplog):
    [stage], url = (
        list_resources(aws_engine, "ApiGatewayV2::Stage"),
        aws_engine.deployment.get_outputs()[URL_OUTPUT],
    )
    assert stage["DefaultRouteSettings"] == {"ThrottlingRateLimit": 50, "ThrottlingBurstLimit": 100}
    assert not re.search("path|query", json.dumps(stage["AccessLogSettings"]), re.IGNORECASE)
    [authorizer] = list_resources(aws_engine, "ApiGatewayV2::Authorizer")
    assert authorizer["JwtConfiguration"] == {"Issuer": ISSUER, "Audience": ["handrail"]}
    workers = [f for f in aws_engine.deployment.functions.values() if f.handler.endswith(".work")]
    assert {function.environment["HANDRAIL_PUBLIC_URL"] for function in workers} == {url}

    aws_api.as_anonymous().get("/callbacks/hush.hush")
    logged = repr([vars(record) for record in caplog.records])
    assert "GET /callbacks/<token>" in logged
    assert "hush" not in logged


@pytest.mark.parametrize(
    ("jwt", "caller", "permissions", "options", "complaint"),
    [
        (True, "clerk", ["strat"], {}, "one or more of: start"),
        (True, "clerk", ["read"], {"workflows": ["order"]}, 'no workflow "order"'),
        (True, "clerk", ["read"], {"roles": ["manager"]}, "the token says who holds it"),
        (True, "x" * 3000, ["read"], {}, "more than 2500 bytes"),
        (False, "manager", ["read"], {}, "grant to a role, a user or an ARN"),
    ],
)
def test_grant_rejects_invalid_arguments(jwt, caller, permissions, options, complaint):
    stack = Stack(App(context={UNBUNDLED: "1"}), "Stack")
    workflows = Workflows(stack, "Workflows", workflows=[shop.orders])
    api = Api(stack, "Api", workflows=workflows, jwt=Jwt(ISSUER, "handrail") if jwt else None)
    with pytest.raises(DefinitionError, match=complaint):
        api.grant(caller, *permissions, **options)
