"""An edit leaves the other fields as they are, also those that their plain data does not determine."""

import pytest
from pydantic import BaseModel, Field

from handrail import Approval, Workflow
from handrail.errors import InvalidInputError
from tests.support.actors import MANAGER, get_only_task


class Fee(BaseModel):
    percent: int = Field(5, exclude_if=lambda percent: percent == 0)


class Payment(BaseModel):
    amount: int
    fees: list[Fee]


class Route(BaseModel):
    source: str = Field(alias="target")
    target: str = Field(alias="source")


class Shipment(BaseModel):
    weight: int
    route: Route


def approve_with_edits(engine, value, edits):
    run = engine.run(Workflow("edited", Approval("ok", roles=["manager"]), input=type(value)), value)
    return engine.approve(get_only_task(engine, run).id, edits=edits, actor=MANAGER).output


@pytest.mark.parametrize("edits", [{"amount": 2}, {"fees": {"1": {"percent": 7}}}])
def test_edit_keeps_a_nested_field_that_the_serializer_omits(engine, edits):
    output = approve_with_edits(engine, Payment(amount=1, fees=[Fee(percent=0), Fee()]), edits)
    assert output.fees[0].percent == 0


@pytest.mark.parametrize(
    ("edits", "expected_target"), [({"weight": 2}, "Rome"), ({"route": {"target": "Bern"}}, "Bern")]
)
def test_edit_reads_keys_as_field_names_where_aliases_are_swapped(local_engine, edits, expected_target):
    output = approve_with_edits(
        local_engine, Shipment(weight=1, route=Route(target="Oslo", source="Rome")), edits
    )
    assert (output.route.source, output.route.target) == ("Oslo", expected_target)


def test_edit_cannot_turn_a_number_that_is_not_editable_into_a_bool(local_engine):
    approval = Approval("ok", roles=["manager"], editable=["note"])
    run = local_engine.run(Workflow("edited", approval, input=dict), {"count": 1})

    with pytest.raises(InvalidInputError, match="count cannot be edited"):
        local_engine.approve(get_only_task(local_engine, run).id, edits={"count": True}, actor=MANAGER)
