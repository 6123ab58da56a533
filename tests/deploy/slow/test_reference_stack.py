"""`cdk deploy` of the reference stack, as it is, and end-to-end runs on it."""

import http.client
import json
from urllib.parse import urlsplit

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from playwright.sync_api import expect

from tests.api.clients import create_client, start_serve_command
from tests.console.locators import click_button, get_row
from tests.support.cli import PROJECT
from tests.support.model_server import build_openai_reply
from tests.support.polling import wait_until

STACK = ("--stack", "Handrail")
CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
SLOW_MS = 120_000  # allows for the cold start of a function


@pytest.fixture(scope="module")
def outputs(cloud):
    return cloud.deploy(PROJECT, HANDRAIL_MODEL="bedrock:us.amazon.nova-lite-v1:0")


@pytest.fixture(scope="module")
def call(cloud, outputs):
    return sign_as("OperatorRole", cloud, outputs)


def get_credentials(role, cloud):
    keys = cloud.client("sts").assume_role(RoleArn=role, RoleSessionName="test")["Credentials"]
    return keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"]


def sign_as(role, cloud, outputs):
    [api] = (value for name, value in outputs.items() if name.startswith("ApiUrl"))
    signer = Credentials(*get_credentials(outputs[role], cloud))

    def call(method, address, body=None, signed=True):
        url = urlsplit(address if "://" in address else api + address)
        headers = {"Host": url.netloc, "Content-Type": "application/json"}
        request = AWSRequest(method, url.geturl(), headers, None if body is None else json.dumps(body))
        if signed:
            SigV4Auth(signer, "execute-api", "us-east-1").add_auth(request)
        connection = http.client.HTTPConnection("127.0.0.1", cloud.port, timeout=60)
        connection.request(method, url.path, request.body, dict(request.headers))
        with connection.getresponse() as response:
            return response.status, json.load(response)

    return call


def load_sample(name):
    return json.loads((PROJECT / "statemachines" / "inputs" / f"{name}.json").read_text())


def wait_for_stop(call, run_id):
    return wait_until(lambda: (run := call("GET", f"/runs/{run_id}")[1])["status"] != "running" and run)


def test_stack_run_starts_over_http(call):
    assert call("POST", "/workflows/orders/runs", load_sample("orders"), signed=False)[0] == 403
    assert call("POST", "/workflows/orders/runs", {"sku": "A-1"})[0] in (400, 422)

    status, run = call("POST", "/workflows/orders/runs", {"sku": "HTTP-1", "value": 120})

    assert status == 202
    assert wait_for_stop(call, run["id"])["output"]["total"] == "120.00"
    assert "/workflows/orders/runs" in call("GET", "/openapi.json")[1]["paths"]


def test_stack_manager_approves_over_http(cloud, outputs, call):
    run_id = call("POST", "/workflows/orders/runs", load_sample("orders_large"))[1]["id"]
    manager = sign_as("ManagerRole", cloud, outputs)
    [task] = wait_until(lambda: manager("GET", "/tasks")[1]["items"])

    assert call("POST", f"/tasks/{task['id']}/approve", {})[0] == 403
    assert manager("POST", f"/tasks/{task['id']}/approve", {})[0] == 200
    assert wait_for_stop(call, run_id)["output"]["approved_by"] == outputs["ManagerRole"]


def test_stack_manager_approves_through_serve(cloud, outputs, call):
    run_id = call("POST", "/workflows/orders/runs", load_sample("orders_large"))[1]["id"]
    keys = dict(zip(CREDENTIAL_VARIABLES, get_credentials(outputs["ManagerRole"], cloud), strict=True))

    with start_serve_command(cloud.directory, *STACK, **cloud.env | keys) as (_, announcement):
        api = create_client(announcement["url"], announcement["token"])
        [task] = wait_until(lambda: api.get("/tasks").json["items"])
        assert api.get(f"/runs/{run_id}/definition").json["name"] == "orders"
        approved = api.post(f"/tasks/{task['id']}/approve", wait=25).json

    assert approved["output"]["approved_by"] == outputs["ManagerRole"]


def test_console_finds_edits_and_audits_a_run_through_serve(cloud, outputs, call, page):
    order = load_sample("orders_large") | {"sku": "CONSOLE-1"}
    run_id = call("POST", "/workflows/orders/runs", order)[1]["id"]
    assert wait_for_stop(call, run_id)["status"] == "waiting"
    keys = dict(zip(CREDENTIAL_VARIABLES, get_credentials(outputs["ManagerRole"], cloud), strict=True))

    with start_serve_command(cloud.directory, *STACK, **cloud.env | keys) as (_, served):
        page.goto(f"{served['url']}/#token={served['token']}")
        page.set_default_timeout(SLOW_MS)
        get_row(page, run_id).click()
        click_button(page, "Edit")
        page.get_by_label("Goods").fill("45000")
        click_button(page, "Approve with these edits")
        expect(get_row(page, run_id)).to_have_count(0, timeout=SLOW_MS)

        page.goto(f"{served['url']}/#/runs?search=console-1")
        get_row(page, run_id[:8]).click()
        expect(page.locator(".subtitle .badge.completed")).to_be_visible(timeout=SLOW_MS)
        expect(get_row(page, "book")).to_be_visible()
        page.get_by_role("link", name="Audit trail").click()
        expect(page.get_by_role("main")).to_contain_text(outputs["ManagerRole"], timeout=SLOW_MS)
        page.goto("about:blank")

    assert wait_for_stop(call, run_id)["output"]["total"] == "45000.00"


def test_stack_run_starts_on_an_event(cloud, call):
    def from_events():
        return [r for r in cloud.handrail("runs", *STACK).json if r["id"].startswith("orders-")]

    detail = json.dumps({"sku": "EVENT-1", "value": 80, "urgent": True})
    cloud.client("events").put_events(
        Entries=[{"Source": "shop", "DetailType": "Order placed", "Detail": detail}]
    )

    [run] = wait_until(from_events)
    output = wait_for_stop(call, run["id"])["output"]
    assert (output["sku"], output["carrier"]) == ("EVENT-1", "courier")


def test_stack_link_approves_once_and_records_its_actor(cloud, outputs, call):
    sqs = cloud.client("sqs")
    inbox = sqs.create_queue(QueueName="manager-1")["QueueUrl"]
    cloud.client("sns").subscribe(
        TopicArn=outputs["LinksTopic"],
        Protocol="sqs",
        Endpoint="arn:aws:sqs:us-east-1:000000000000:manager-1",
        Attributes={"RawMessageDelivery": "true", "FilterPolicy": json.dumps({"person": ["manager-1"]})},
    )
    run_id = call("POST", "/workflows/expenses/runs", load_sample("expenses"))[1]["id"]
    [message] = wait_until(lambda: sqs.receive_message(QueueUrl=inbox).get("Messages"))
    link = message["Body"].rpartition(" ")[2]

    assert wait_for_stop(call, run_id)["status"] == "waiting"
    assert call("GET", link, signed=False)[0] == 200
    assert call("POST", link, {"decision": "approve"}, signed=False)[0] == 200
    assert call("POST", link, {"decision": "reject"}, signed=False)[0] in (404, 409)

    assert wait_for_stop(call, run_id)["output"]["approved_by"] == "manager-1"
    trail = cloud.handrail("audit", "export", run_id, *STACK).json
    assert (trail[0]["event"], trail[0]["actor"]) == ("started", outputs["OperatorRole"])
    assert [row["actor"] for row in trail if row["kind"] == "answer"] == ["manager-1"]
    assert cloud.handrail("audit", "verify", run_id, *STACK).code == 0


def test_stack_swarm_runs_over_the_bus_and_queues(cloud, outputs):
    def respond(body):
        mood = {"label": "negative" if "apac" in json.dumps(body) else "positive", "theme": "the kettle"}
        if tools := body.get("tools"):
            return build_openai_reply(calls=[(tools[0]["function"]["name"], json.dumps(mood))])
        return build_openai_reply(json.dumps(mood))

    cloud.models.respond = respond

    run = cloud.handrail("run", "sentiment", "statemachines/inputs/sentiment.json", *STACK).json

    assert (run["status"], run["error"]) == ("completed", None)
    assert (run["output"]["status"], run["output"]["score"]) == ("complete", 0.33)
    assert cloud.handrail("audit", "verify", run["id"], *STACK).code == 0


def test_stack_conversation_answers_two_turns(cloud, call):
    def wait_for_texts(message_count):
        def list_texts():
            conversation = call("GET", path)[1]
            texts = [message["text"] for message in conversation["messages"]]
            return conversation["status"] == "waiting" and len(texts) >= message_count and texts

        return wait_until(list_texts, interval_seconds=0.5)

    cloud.models.respond = lambda body: build_openai_reply(f"re: {body['messages'][-1]['content']}")

    run_id = call("POST", "/conversations", {"workflow": "helpdesk", "text": "Hi"})[1]["id"]
    path = f"/conversations/{run_id}"
    assert wait_for_texts(2) == ["Hi", "re: Hi"]
    assert call("POST", f"{path}/messages", {"text": "Again"})[0] == 200
    assert wait_for_texts(4) == ["Hi", "re: Hi", "Again", "re: Again"]
    assert cloud.handrail("audit", "verify", run_id, *STACK).code == 0
