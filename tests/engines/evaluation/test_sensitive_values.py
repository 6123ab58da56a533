"""Sensitive values stay out of exports, reports and errors, and masked cases still run offline."""

import asyncio
import json
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel

from handrail import (
    Agent,
    Approval,
    Chain,
    Conversation,
    Sensitive,
    Workflow,
    WorkflowContext,
    evaluate,
    step,
    tool,
    workflow,
)
from handrail.engines.evaluation.export import export_dataset
from handrail.engines.evaluation.report_formats import format_html, format_junit, format_text
from handrail.errors import InvalidInputError
from handrail.testing import ScriptedModel, tool_call
from tests.support.evaluation import get_only_case, write_rows

IBAN = "GB29NWBK60161331926819"
TRANSFER = {"iban": IBAN, "born": "1990-05-17", "amount": 5}


class Transfer(BaseModel):
    iban: Sensitive[str]
    born: Sensitive[date]
    amount: int


def test_export_leaves_out_sensitive_values_unless_revealed(engine, tmp_path):
    def pay(iban: Sensitive[str], amount: int) -> str:
        return f"{amount} to {iban}"

    def build_workflow(fee):
        @workflow(name="transfers")
        async def transfer(request: Transfer, ctx: WorkflowContext) -> str:
            calls = (ctx.call(pay, request.iban, amount) for amount in (request.amount, 1))
            await asyncio.gather(*calls)  # concurrent calls have ids, with digests of their arguments
            return await ctx.call(pay, request.iban, request.amount + fee)

        return transfer

    run, path = engine.run(build_workflow(0), TRANSFER), tmp_path / "runs.jsonl"
    first_digest, second_digest = {
        record.lane.split(".")[-2] for record in engine.journal(run.id) if "pay." in record.lane
    }

    assert export_dataset(build_workflow(0), engine, path).masked_count == 1
    assert [text for text in (IBAN, "1990-05", first_digest, second_digest) if text in path.read_text()] == []
    assert [evaluate(build_workflow(fee), dataset=path).ok for fee in (0, 1)] == [True, False]
    assert "revealed" not in [record.kind for record in engine.journal(run.id)]

    assert export_dataset(build_workflow(0), engine, path, reveal=True).masked_count == 0
    assert json.loads(path.read_text())["input"]["iban"] == {"$private": IBAN}
    assert "revealed" in [record.kind for record in engine.journal(run.id)]


def build_checker(*script, **options):
    model = ScriptedModel(*script)
    return Workflow(
        "checks", Agent("check", prompt="Check {iban}", input=Transfer, output=str, model=model, **options)
    )


def test_masked_export_runs_offline_and_detects_a_changed_request(sampled_engine, tmp_path):
    for iban in (IBAN, "DE89370400440532013000"):
        sampled_engine.run(build_checker(f"{iban} is valid"), TRANSFER | {"iban": iban})
    export_dataset(build_checker(), sampled_engine, path := tmp_path / "runs.jsonl")

    first, second = (json.loads(line)["visits"][0] for line in path.read_text().splitlines())
    assert (IBAN in path.read_text(), first["masked_request"]) == (False, second["masked_request"])
    assert evaluate(build_checker(), dataset=path, recorded_model=True).counts["same"] == 2
    changed = build_checker(instructions="Be brief.")
    assert evaluate(changed, dataset=path, recorded_model=True).counts["diverged"] == 2

    export_dataset(changed, sampled_engine, path)  # which must not vouch for a request that was never made
    assert evaluate(changed, dataset=path, recorded_model=True).counts["skipped"] == 2


def look_up(iban: str) -> str:
    return "London"


def get_holder() -> Sensitive[str]:
    return "Ada Lovelace"


@pytest.mark.parametrize("is_input_sensitive", [True, False])
def test_masked_agent_with_tools_runs_offline(sampled_engine, is_input_sensitive, tmp_path):
    def build_workflow(*script, prompt="Check.", holder_tool=get_holder):
        agent = Agent("check", prompt=prompt, tools=[look_up, holder_tool], model=ScriptedModel(*script))
        return Workflow(
            "checks", Chain(step(keep_transfer if is_input_sensitive else get_amount, pure=True), agent)
        )

    def keep_transfer(transfer: Transfer) -> Transfer:
        return transfer

    def get_amount(transfer: Transfer) -> int:
        return transfer.amount

    script = tool_call("get_holder"), tool_call("look_up", iban=IBAN), "An account of Ada Lovelace"
    sampled_engine.run(build_workflow(*script), TRANSFER)
    export_dataset(build_workflow(), sampled_engine, path := tmp_path / "runs.jsonl")

    def get_verdict(**options):
        return get_only_case(evaluate(build_workflow(**options), dataset=path, recorded_model=True))[0]

    assert [text for text in (IBAN, "Lovelace", "London") if text in path.read_text()] == []
    assert (get_verdict(), get_verdict(prompt="Verify.")) == ("same", "diverged")
    assert get_verdict(holder_tool=tool(get_holder, approval=Approval("ok", roles=["manager"]))) == "diverged"


@pytest.mark.parametrize("options", [{"pure": True}, {"once": True}], ids=["pure", "lane"])
def test_case_that_needs_withheld_arguments_is_skipped_unless_its_request_changed(
    sampled_engine, options, tmp_path
):
    tools = [step(look_up, **options)]
    flow = build_checker(tool_call("look_up", iban=IBAN), "An account in London", tools=tools)
    sampled_engine.run(flow, TRANSFER)
    export_dataset(flow, sampled_engine, path := tmp_path / "runs.jsonl")

    report = evaluate(flow, dataset=path, recorded_model=True)
    assert (report.ok, report.skipped) == (False, {"masked in the data set": 1})
    changed = build_checker(tools=tools, instructions="Be brief.")
    assert get_only_case(evaluate(changed, dataset=path, recorded_model=True))[0] == "diverged"


def test_masked_conversation_is_skipped_unless_its_request_changed(sampled_engine, tmp_path):
    def build_chat(*script, **options):
        agent = Agent("clerk", tools=[get_holder], model=ScriptedModel(*script), **options)
        return Workflow("chat", Conversation(agent))

    sampled_engine.run(build_chat(tool_call("get_holder"), "It is Ada Lovelace."), "Whose account is it?")
    export_dataset(build_chat(), sampled_engine, path := tmp_path / "runs.jsonl")

    reports = [
        evaluate(chat, dataset=path, recorded_model=True)
        for chat in (build_chat(), build_chat(instructions="Be brief."))
    ]
    assert [report.cases[0].verdict for report in reports] == ["skipped", "diverged"]
    assert "Lovelace" not in path.read_text()


class Account(BaseModel):
    pin: Sensitive[int]
    tier: Sensitive[Literal["gold4711", "silver"]] | None = None


@step(pure=True)
def open_account(transfer: Transfer) -> Account:
    return Account(pin=transfer.amount * 4711)


accounts = Workflow("accounts", open_account)
HEADER = "iban,born,amount,expected.pin\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f"{HEADER}GB1,x4711,5,1\n", r"a\.csv:B2 \(born\): \*+ is not a date"),
        ("a.csv", f"{HEADER}GB1,03/04/4711,5,1\n", "the day or the month first"),
        ("a.csv", f"{HEADER}GB1,4711-02-30,5,1\n", "not a date that exists"),
        ("a.csv", f"{HEADER}GB1,4711-02-03 25:00,5,1\n", "a time that does not exist"),
        ("a.csv", f"{HEADER}GB1,1990-05-17,5,4.711\n".replace(",", ";"), "decimal mark"),
        ("a.csv", "GB4711,1990-05-17,5,1\n", "the header has no column for iban"),
        (
            "a.csv",
            "iban,born,amount,expected.tier\nGB1,1990-05-17,5,Gold4711\n",
            "none of the output's values",
        ),
        ("a.xlsx", [HEADER.strip().split(","), ["GB1", "1990-05-17", 5, "pin 4711"]], r"D2.*is not a number"),
        ("a.jsonl", '{"iban": GB4711}', r"a\.jsonl:1: this is not valid JSON.*column 10"),
        ("a.jsonl", '{"iban": {"4711": 1, "4711": 2}}', "appears twice"),
        (
            "a.jsonl",
            '{"iban": 4711, "born": "4711", "amount": 5, "expected.pin": 1}',
            "iban: Input should be",
        ),
        ("a.jsonl", json.dumps(TRANSFER | {"expected.pin": "pin 4711"}), "expected.pin does not fit"),
        ("a.yaml", "- iban: *4711", "names no finished anchor"),
    ],
)
def test_dataset_error_quotes_no_sensitive_cell(name, content, message, tmp_path):
    write_rows(tmp_path / name, content)
    with pytest.raises(InvalidInputError, match=message) as raised:
        evaluate(accounts, dataset=tmp_path / name)
    assert "711" not in str(raised.value).replace(str(tmp_path), "").partition("It can be")[0]


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (
            lambda transfer, recorded, new: float(f"pin {new.pin + 10_000}"),
            r"raised ValueError at \S+\.py:\d+$",
        ),
        (lambda transfer, recorded, new: new.pin, "from 0 to 1, not a value of type int$"),
    ],
)
def test_scorer_error_quotes_no_sensitive_value(scorer, message, tmp_path):
    write_rows(tmp_path / "a.csv", f"{HEADER}GB1,1990-05-17,1,4711\n")
    with pytest.raises(InvalidInputError, match=message):
        evaluate(accounts, dataset=tmp_path / "a.csv", scorers=[scorer])


def test_reports_mask_expected_and_new_sensitive_values(tmp_path):
    rows = [
        {"input": TRANSFER | {"amount": 1}, "expected": expected}
        for expected in ({"pin": 94711}, {"tier": "gold4711"})
    ]
    write_rows(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))

    report = evaluate(accounts, dataset=tmp_path / "a.jsonl")

    texts = format_junit(report), format_html(report), "".join(format_text(report)), str(report.as_json())
    assert (report.counts["regressed"], [text for text in texts if "4711" in text]) == (2, [])
