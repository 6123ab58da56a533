"""What an approver's edit may change, and that the next step receives exactly that."""

from decimal import Decimal
from enum import Enum

import pytest
from pydantic import BaseModel, SerializeAsAny

from handrail import Approval, Chain, Workflow
from handrail.errors import DefinitionError, InvalidInputError, NeedsHumanError, NotAllowedError
from statemachines.expenses import expenses
from statemachines.orders import orders
from tests.support.actors import CLERK, MANAGER, MANAGER_2, get_only_task, list_refusal_causes
from tests.support.history import dump_displayed_json
from tests.support.payouts import ALPHA, BETA, UNNAMED, Card, Payee, Payout, Transfer

MASK = "********"


def mask(payee, **changes):
    return {**payee, "iban": MASK, **changes}


def open_task(engine, value, input_type=Payout, **options):
    workflow = Workflow("paying", Approval("check", roles=["manager"], **options), input=input_type)
    return get_only_task(engine, engine.run(workflow, value, actor=CLERK)).id


def approve(engine, value, edits, input_type=Payout, **options):
    return engine.approve(open_task(engine, value, input_type, **options), edits=edits, actor=MANAGER)


@pytest.mark.parametrize(
    ("field", "edit", "expected"),
    [
        ("note", None, None),
        ("options", {"gift": None}, {"wrap": "red"}),
        ("options", {"gift": {"$replace": None}}, {"gift": None, "wrap": "red"}),
        ("options", {"$replace": {"new": None}}, {"new": None}),
        ("limits", {"1": None, "2": 7}, {1: None, 2: 7}),
        ("limits", {"$replace": {}}, {}),
        ("address", {"floor": None}, {"city": "Oslo"}),
        ("payment", {"amount": 9}, Card(number="4111", amount=9)),
        ("payment", {"method": "transfer", "iban": "X"}, Transfer(iban="X", amount=5)),
        ("fallback", {"iban": "X", "number": None}, Transfer(iban="X", amount=6)),
        ("fallback", {"$replace": {"iban": "X", "amount": 1}}, Transfer(iban="X", amount=1)),
        ("fallback", None, None),
    ],
)
def test_edit_changes_exactly_its_field(local_engine, field, edit, expected):
    assert approve(local_engine, {}, {field: edit}).output == Payout(**{field: expected})


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"options": {"gfit": None}}, 'no field "options.gfit". Did you mean "gift"'),
        ({"nose": None}, 'no field "nose"'),
        ({"options": {"new": MASK}}, "options.new: .* cannot hold masked"),
        ({"payment": {"method": "transfer"}}, "iban: Field required"),
        ({"payment": {"amount": 0}}, "greater than 0"),
        ({"payees": {"0": {"amont": 5}}}, 'no field "payees.0.amont"'),
        ({"payees": {"3": ALPHA}}, "has 2 items, so no index 3"),
        ({"payees": [mask(UNNAMED[0], amount=7)]}, "payees.0: cannot tell which"),
        ({"payees": [mask(UNNAMED[1]), mask(UNNAMED[0])]}, "payees.0: cannot tell which"),
        ({"payees": [*map(mask, UNNAMED), mask(UNNAMED[0])]}, "payees.2: cannot tell which"),
    ],
)
def test_edit_is_rejected_with_its_location(local_engine, edits, message):
    with pytest.raises(InvalidInputError, match=message):
        approve(local_engine, {"payees": UNNAMED}, edits)


@pytest.mark.parametrize(
    ("payees", "edit", "expected"),
    [
        ([ALPHA, BETA], [mask(ALPHA, amount=2), mask(BETA, amount=1)], [(ALPHA, 2), (BETA, 1)]),
        ([ALPHA, BETA], [mask(BETA, amount=5), mask(ALPHA, amount=6)], [(BETA, 5), (ALPHA, 6)]),
        ([ALPHA, BETA], [mask(BETA, amount=1)], [(BETA, 1)]),
        ([ALPHA], [BETA, mask(ALPHA, amount=3)], [(BETA, 2), (ALPHA, 3)]),
        ([ALPHA], [mask(ALPHA, name="renamed", amount=3), BETA], [(ALPHA, 3), (BETA, 2)]),
        (UNNAMED, [mask(UNNAMED[1]), mask(UNNAMED[1])], [(ALPHA, 2), (BETA, 2)]),
        (UNNAMED, [mask(UNNAMED[1])], [(BETA, 2)]),
        (UNNAMED, {"0": None, "1": {"amount": 1}, "2": ALPHA}, [(BETA, 1), (ALPHA, 1)]),
    ],
)
def test_edit_of_a_list_keeps_each_masked_field_with_its_item(local_engine, payees, edit, expected):
    run = approve(local_engine, {"payees": payees}, {"payees": edit})
    assert [(p.iban, p.amount) for p in run.output.payees] == [(p["iban"], amount) for p, amount in expected]
    assert "NO11" not in dump_displayed_json(local_engine, run.id)


def test_edit_removes_a_key_and_changes_members_on_both_engines(engine):
    edits = {"options": {"gift": None}, "payment": {"iban": "X"}, "payees": [mask(BETA, amount=4)]}
    assert approve(engine, {"payees": [ALPHA, BETA]}, edits).output == Payout(
        options={"wrap": "red"}, payment=Transfer(iban="X", amount=5), payees=[{**BETA, "amount": 4}]
    )


def test_edit_changes_the_member_of_the_whole_value(local_engine):
    run = approve(local_engine, Card(number="4111", amount=5), {"iban": "X"}, Card | Transfer)
    assert run.output == Transfer(iban="X", amount=5)


class Size(Enum):
    LARGE = "large"


class Company(Payee):
    registration: str


class Update(BaseModel):
    amount: int = 0
    note: str | None = None
    size: Size | str = "large"
    payees: list[SerializeAsAny[Payee]] = []


def test_edit_keeps_the_classes_and_set_fields_of_everything_else(engine):
    companies = [Company(**ALPHA, registration="A"), Company(**BETA, registration="B")]
    edits = {"amount": 2, "payees": {"1": {"amount": 5}}}

    output = approve(engine, Update(size=Size.LARGE, payees=companies), edits, Update).output

    assert (output.amount, output.size) == (2, Size.LARGE)
    assert output.payees == [companies[0], companies[1].model_copy(update={"amount": 5})]
    assert output.model_fields_set == {"amount", "size", "payees"}


class Changes(BaseModel):
    updates: list[Update]
    fallback: Update = Update()


DISPLAYED = {"amount": 0, "note": None, "size": "large", "payees": []}


@pytest.mark.parametrize(
    ("edits", "editable", "expected"),
    [
        ({"updates": {"0": {"note": None}}}, None, {"updates": [{"note": None}]}),
        ({"fallback": {"amount": 0}}, None, {"updates": [{}], "fallback": {"amount": 0}}),
        (
            {"updates": [{**DISPLAYED, "amount": 2}], "fallback": DISPLAYED},
            None,
            {"updates": [{"amount": 2}]},
        ),
        ({"updates": {"0": {"amount": 0, "note": None}}}, ["updates.*.amount"], {"updates": [{"amount": 0}]}),
    ],
    ids=["null", "default", "whole_value", "not_editable"],
)
def test_edit_sets_the_fields_that_it_names_unless_it_repeats_the_whole_value(
    local_engine, edits, editable, expected
):
    output = approve(local_engine, {"updates": [{}]}, edits, Changes, editable=editable).output

    assert output.model_dump(exclude_unset=True) == expected


def test_fork_of_displayed_value_leaves_unset_fields_unset(local_engine):
    def list_set_fields(update: Update) -> list[str]:
        return sorted(update.model_fields_set)

    run = local_engine.run(Workflow("updating", list_set_fields), {"amount": 1})
    displayed = {"amount": 2, "note": None, "size": "large", "payees": []}
    assert local_engine.fork(run.id, "list_set_fields", value=displayed).output == ["amount"]


def test_editable_rejects_other_changes_and_leaves_the_task_open(engine):
    editable = ["note", "payees.*.amount"]
    task_id = open_task(engine, {"payees": [ALPHA, BETA]}, editable=editable)
    assert engine.task_form(task_id)["editable"] == editable
    for edits, path in [
        ({"options": {"gift": None}}, "options.gift"),
        ({"payees": {"1": {"iban": "other"}}}, "payees.1.iban"),
        ({"payees": {"0": None}}, "payees"),
        ({"$replace": {"payees": [mask(ALPHA), mask(BETA)], "limits": {}}}, "limits.1"),
    ]:
        with pytest.raises(InvalidInputError, match=f"^{path} cannot be edited"):
            engine.approve(task_id, edits=edits, actor=MANAGER)

    unchanged = {"address": {"city": "Oslo"}}
    run = engine.approve(task_id, edits={**unchanged, "payees": {"1": {"amount": 9}}}, actor=MANAGER)
    assert run.output.total == 10


def test_editable_when_empty_allows_only_a_plain_approval(local_engine):
    task_id = open_task(local_engine, 5, int, editable=[])
    with pytest.raises(InvalidInputError, match="no field is editable"):
        local_engine.approve(task_id, edits=6, actor=MANAGER)
    assert local_engine.approve(task_id, actor=MANAGER).output == 5


@pytest.mark.parametrize(
    ("path", "message"),
    [("nte", 'Did you mean "note"'), ("payees.amount", r"lines\.\*\.amount"), ("note.x", 'no field "x"')],
)
def test_editable_with_an_unknown_path_is_a_definition_error(path, message):
    with pytest.raises(DefinitionError, match=message):
        Workflow("paying", Approval("check", roles=["manager"], editable=[path]), input=Payout)


@pytest.mark.parametrize(
    ("workflow", "value", "field"),
    [
        (expenses, {"purpose": "train", "amount": 80}, "amount"),
        (orders, {"sku": "A", "value": 48000}, "goods"),
    ],
)
def test_reference_workflow_rejects_an_edit_above_the_request(local_engine, workflow, value, field):
    task = get_only_task(local_engine, local_engine.run(workflow, value))
    with pytest.raises(InvalidInputError, match=f"{field} must not exceed"):
        local_engine.approve(task.id, edits={field: Decimal(220_000)}, actor=MANAGER)


def test_supply_never_passes_a_mask_on_as_data(local_engine):
    def request_confirmation(payee: Payee) -> Payee:
        raise NeedsHumanError("the amount is unusual")

    task = get_only_task(local_engine, local_engine.run(Workflow("confirming", request_confirmation), ALPHA))
    assert local_engine.supply(task.id, {**task.data, "amount": 3}).output == Payee(**{**ALPHA, "amount": 3})


def test_reject_is_rejected_for_the_requester_and_for_a_blank_reason(engine):
    workflow = Workflow("paying", Chain(Approval("check", roles=["manager"])), input=int)
    run = engine.run(workflow, 5, actor=MANAGER)
    task_id = get_only_task(engine, run).id
    with pytest.raises(NotAllowedError, match="made this request"):
        engine.reject(task_id, "withdrawn", actor=MANAGER)
    for reason in ("", " \n\u200b"):
        with pytest.raises(InvalidInputError, match="must not be blank"):
            engine.reject(task_id, reason, actor=MANAGER_2)
    with pytest.raises(InvalidInputError, match="must not be blank"):
        engine.cancel(run.id, reason=" ")
    assert list_refusal_causes(engine, run) == ["own_request", "blank_reason", "blank_reason"]
    assert engine.reject(task_id, "too much", actor=MANAGER_2).status == "failed"
