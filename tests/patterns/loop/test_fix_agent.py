from datetime import date
from pathlib import Path

import pytest
from pydantic import BaseModel, Field, SecretStr, model_validator

from handrail import FixAgent, Loop, Violation, Workflow
from handrail.errors import DefinitionError
from handrail.testing.models import ScriptedModel


class Line(BaseModel):
    item: str
    discount: int | None = Field(default=None, ge=0)


class Invoice(BaseModel):
    account: SecretStr = SecretStr("DE-0042")
    issued: date = date(2027, 1, 1)
    lines: list[Line]

    @model_validator(mode="after")
    def no_odd_discounts(self):
        assert not any(line.discount == 13 for line in self.lines), "13 is not on the price list"
        return self


def check(invoice: Invoice) -> list[Violation]:
    return [
        Violation(
            error_code="HIGH", field_path=f"/lines/{n}/discount", expected="20 at most", actual=line.discount
        )
        for n, line in enumerate(invoice.lines)
        if line.discount and line.discount > 20
    ]


BAD = Invoice(lines=[Line(item="pens {current}"), Line(item="ink", discount=90)])
GOOD = Invoice(lines=[Line(item="pens {current}"), Line(item="ink", discount=20)])


def run_fix_loop(engine, model, prompt="", **options):
    return engine.run(Workflow("invoices", Loop(check, FixAgent(prompt, model=model, **options))), BAD)


def test_fix_agent_requests_only_invalid_fields(engine):
    model = ScriptedModel({"lines[1].discount": 50}, {"lines[1].discount": 20, "issued": "1999-01-01"})
    run = run_fix_loop(engine, model, "It was issued on {original.issued}.", source="§4 caps discounts.")
    assert run.output == GOOD
    first, second = model.requests
    [(field, schema)] = first.schema["properties"].items()
    assert (field, schema["type"], schema["minimum"]) == ("lines[1].discount", "integer", 0)
    for part in ("§4 caps", "issued on 2027-01-01", "20 at most", "pens {current}", ":90", ":50"):
        assert part in second.text
    assert "DE-0042" not in second.text
    assert sum("usage" in record.info for record in engine.journal(run.id)) == 2


@pytest.mark.parametrize(
    ("wrong", "complaint"), [(None, "valid integer"), (-1, "or equal"), (13, "price list")]
)
def test_fix_agent_retries_an_invalid_value(local_engine, wrong, complaint):
    model = ScriptedModel({"lines[1].discount": wrong}, {"lines[1].discount": 20})
    assert run_fix_loop(local_engine, model).output == GOOD
    assert complaint in model.requests[1].text


def test_fix_agent_requests_a_copied_number_separately(local_engine):
    model = ScriptedModel({"lines[1].discount": 90}, {"lines[1].discount": 20})
    assert run_fix_loop(local_engine, model).output == GOOD
    assert "must be 20 at most" in model.requests[1].text
    assert "90" not in model.requests[1].text


def test_fix_agent_ignores_changes_to_other_fields(local_engine):
    model = ScriptedModel({"lines": [{"item": "gold"}, {"item": "silver", "discount": 20}]})
    assert run_fix_loop(local_engine, model).output == GOOD


def test_fix_agent_replaces_a_plain_text_draft(local_engine):
    def check_politeness(text: str) -> list[Violation]:
        return [] if "please" in text else [Violation(error_code="RUDE", field_path="$")]

    flow = Workflow(
        "notes", Loop(check_politeness, FixAgent(model=ScriptedModel({"document": "Pay, please."})))
    )
    assert local_engine.run(flow, "Pay.").output == "Pay, please."


def test_human_fix_is_limited_to_invalid_fields(engine):
    run = run_fix_loop(engine, ScriptedModel(lambda request: "I cannot"))
    [task] = engine.tasks(run_id=run.id)
    assert engine.supply(task.id, {"lines": [{"item": "x"}, {"item": "y", "discount": 20}]}).output == GOOD


def test_fix_agent_reads_source_material_from_a_file(local_engine, tmp_path):
    (tmp_path / "policy.txt").write_text("第四条：折扣上限", encoding="utf-8-sig")
    model = ScriptedModel({"lines[1].discount": 20})
    run_fix_loop(local_engine, model, source=tmp_path / "policy.txt")
    assert "Source:\n第四条" in model.requests[0].text


def test_fix_agent_reports_definition_errors():
    with pytest.raises(DefinitionError, match=r'(?s)Did you mean "issued".*cannot read "nowhere.txt"'):
        Workflow("invoices", Loop(check, FixAgent("{current.isued}", source=Path("nowhere.txt"))))
