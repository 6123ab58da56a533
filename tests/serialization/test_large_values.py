"""Every step gets a large field exactly, although an unchanged one is not validated or copied again."""

import copy
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    TypeAdapter,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import TzInfo, to_json

from handrail import (
    LocalEngine,
    Sensitive,
    Workflow,
)
from handrail.errors import ContractError
from handrail.serialization import codec
from handrail.serialization.contracts import Payload, get_contract
from handrail.serialization.fragments import Fragment
from handrail.serialization.large_values import RECENT_FRAGMENTS
from handrail.serialization.masking import MASK
from tests.serialization.generated_values import SCALAR_TYPES, Mode, generate_nested_types, snapshot
from tests.serialization.large_orders import (
    PADDING,
    Line,
    Order,
    PricedLine,
    PricedRow,
    Row,
    make_order,
    pass_through,
    set_last,
)

QUICK = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def test_large_field_delivers_generated_changes_exactly(tmp_path):
    @settings(QUICK, max_examples=60)
    @given(st.data(), generate_nested_types(st.sampled_from(SCALAR_TYPES)))
    def check_delivery(data, typed_instances):
        annotation, instances = typed_instances
        row = create_model("GeneratedRow", value=annotation, padding=(str, PADDING))
        holder = create_model("Holder", rows=list[row])
        first, second = (row(value=data.draw(instances)) for _ in range(2))

        def replace_last(value):
            value.rows[-1].value = second.value

        run, received = pass_through(engine, holder, holder(rows=[first] * 8), replace_last)
        assert run.error is None
        assert received == [snapshot(holder(rows=[first] * 7 + [second]))] * 2

    with LocalEngine(tmp_path / "runs.db") as engine:
        check_delivery()


def nest_plain_types(typed_instances):
    annotation, instances = typed_instances
    model = create_model("Plain", first=annotation, second=(annotation | None, None))
    typed_dict = TypedDict("Keyed", {"first": annotation, "second": NotRequired[annotation]})  # noqa: UP013
    arguments = st.fixed_dictionaries({"first": instances}, optional={"second": instances})
    lists = st.lists(instances, max_size=3)
    return st.sampled_from(
        [
            (model, arguments.map(lambda given: model(**given))),
            (typed_dict, arguments),
            (list[annotation], lists),
            (tuple[annotation, ...], lists.map(tuple)),
            (dict[str, annotation], st.dictionaries(st.sampled_from(["a", "b", "$c"]), instances)),
            (Annotated[annotation, AfterValidator(lambda valid: valid)], instances),
            (Any, instances),
        ]
    )


@settings(QUICK, max_examples=120)
@given(st.data(), st.sampled_from(SCALAR_TYPES).flatmap(nest_plain_types).flatmap(nest_plain_types))
def test_fast_paths_store_what_the_general_path_stores(data, typed_instances):
    annotation, instances = typed_instances
    row = create_model("GeneratedRow", value=annotation, padding=str)
    values = data.draw(st.lists(instances, min_size=1, max_size=3))
    fast, general = get_contract(list[row]), get_contract(Annotated[list[row], BeforeValidator(list)])

    for padding, count in (("", 1), ("", 16), (PADDING, 20)):
        rows = [row(value=value, padding=padding) for value in values * count]
        payload = fast.serialize(rows)
        assert payload.data == general.serialize(rows).data
        assert snapshot(fast.deserialize(payload)) == snapshot(rows)

    with RECENT_FRAGMENTS.set({}):
        reloaded = reload_payload(payload)
        assert snapshot(restored := fast.deserialize(reloaded)) == snapshot(rows)
        assert fast.serialize(restored).data == payload.data


def reload_payload(payload):
    """Return `payload` as another process loads it."""
    fragments = {digest: Fragment(fragment.data) for digest, fragment in payload.fragments.items()}
    return Payload(payload.stored, payload.type, payload.fingerprint, fragments)


@settings(QUICK, max_examples=100)
@given(st.data(), *[st.sampled_from(SCALAR_TYPES).flatmap(nest_plain_types)] * 2)
def test_reader_of_another_type_passes_on_what_the_general_path_reads(data, written, read):
    writer, reader = (
        get_contract(list[create_model("GeneratedRow", value=annotation, padding=(str, PADDING))])
        for annotation, _ in (written, read)
    )
    payload = writer.serialize([{"value": value} for value in data.draw(st.tuples(*[written[1]] * 2))] * 4)

    def pass_on(stored):
        try:
            with RECENT_FRAGMENTS.set({}):
                return snapshot(value := reader.deserialize(stored)), reader.serialize(value).data
        except ContractError as error:
            return str(error)

    assert pass_on(reload_payload(payload)) == pass_on(Payload(payload.data, payload.type))


@pytest.mark.parametrize("suffix", ["", ".120000", "Z", ".000001+00:00", "-03:30", "+00:19:32"])
def test_column_of_datetimes_is_stored_like_a_single_one(suffix):
    value = datetime.fromisoformat(f"0999-01-02T03:04:05{suffix}")
    offset = value.utcoffset()
    values = [value if offset is None else value.replace(tzinfo=TzInfo(offset.total_seconds()))] * 20

    assert get_contract(list[datetime]).serialize(values).data == to_json(
        [{"$datetime": value.isoformat()}] * 20
    )


@pytest.mark.parametrize("row_count", [1, 20, 5000])
def test_quote_in_a_tuple_is_masked_at_each_row_count(local_engine, row_count):
    class Payee(BaseModel):
        account: Sensitive[str]

    def list_quotes(payee: Payee) -> list[tuple[str, ...]]:
        return [("account", payee.account)] * row_count

    run = local_engine.run(Workflow("quotes", list_quotes), {"account": "DE89370400440532013000"})

    assert run.as_json()["output"] == [["account", MASK]] * row_count


@settings(QUICK, max_examples=120)
@given(st.data(), st.sampled_from(SCALAR_TYPES).flatmap(nest_plain_types))
def test_masked_json_equals_that_of_the_decoded_value(data, typed_instances):
    annotation, instances = typed_instances
    stored = get_contract(annotation).serialize(data.draw(instances)).data

    assert repr(codec.to_masked_json(stored)) == repr(codec.to_jsonable(codec.decode(stored)))


@pytest.mark.parametrize("suffix", ["", ".120000", "+00:00", ".000001+00:00", "-03:30", "+00:19:32"])
def test_masked_json_formats_a_datetime_as_pydantic_does(suffix):
    value = datetime.fromisoformat(f"0999-01-02T03:04:05{suffix}")

    assert codec.to_masked_json(codec.encode([value, '{"$date":"x"}'])) == codec.to_jsonable(
        [value, '{"$date":"x"}']
    )
    assert codec.to_masked_json(codec.encode([value])) == codec.to_jsonable([value])


def replace_last_with_subclass(order):
    order.rows[-1] = PricedRow(quantity=8, tags=["a"])


EQUAL_LOOKING_CHANGES = {
    "true_for_one": set_last("extra", True),
    "float_for_int": set_last("extra", 1.0),
    "decimal_for_int": set_last("extra", Decimal(1)),
    "enum_for_text": set_last("extra", Mode.FAST),
    "default_becomes_set": set_last("note", None),
    "field_becomes_unset": lambda order: order.rows[-1].model_fields_set.discard("tags"),
    "subclass": replace_last_with_subclass,
    "nested_list": lambda order: order.rows[3].tags.append("b"),
    "item_moves_between_lists": lambda order: order.rows[3].tags.append(order.rows[4].tags.pop()),
    "order": lambda order: order.rows.insert(4, order.rows.pop(5)),
    "nothing": lambda order: None,
}


@pytest.mark.parametrize("case", EQUAL_LOOKING_CHANGES)
def test_large_field_delivers_a_change_that_compares_equal(local_engine, case):
    expected = make_order()
    EQUAL_LOOKING_CHANGES[case](expected)

    _, received = pass_through(local_engine, Order, make_order(), EQUAL_LOOKING_CHANGES[case])

    assert received == [snapshot(expected)] * 2


def rename_last_key(rows):
    rows[-1]["renamed"] = rows[-1].pop("fast")


def replace_key_with_enum(rows):
    rows[-1][Mode.FAST] = rows[-1].pop("fast")


@pytest.mark.parametrize(
    "change",
    [
        rename_last_key,
        replace_key_with_enum,
        lambda rows: rows[-1].update(fast=True),
        lambda rows: rows.pop(),
    ],
)
def test_large_untyped_rows_deliver_a_changed_key_or_type(local_engine, change):
    rows = [{"padding": PADDING, "fast": 1} for _ in range(20)]
    change(expected := copy.deepcopy(rows))

    _, received = pass_through(local_engine, list[dict], rows, change)

    assert received == [snapshot(expected)] * 2


class Card(BaseModel):
    kind: Literal["card"] = "card"
    at: datetime


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"


@dataclass
class Point:
    x: float
    padding: str = PADDING


class Totalled(BaseModel):
    rows: list[Row] = Field(min_length=8)
    total: int

    @model_validator(mode="after")
    def check_total(self):
        assert self.total == sum(row.quantity for row in self.rows), "wrong total"
        return self


class Counted(BaseModel):
    rows: list[Row]
    total: int

    @field_validator("total")
    @classmethod
    def check_total(cls, total, info):
        assert total == sum(row.quantity for row in info.data["rows"]), "wrong total"
        return total


SHAPES = {
    "text": (str, PADDING * 8),
    "bytes": (bytes, b"\0" * 20_000),
    "union_with_enum": (list[Line], [Line(quantity=1, mode=Mode.FAST), Line(quantity=2)] * 10),
    "subclass_rows": (list[Line], [PricedLine(quantity=1)] * 20),
    "tagged_union": (
        list[Annotated[Card | Cash, Field(discriminator="kind")]],
        [Card(at=datetime(2026, 1, 1, tzinfo=UTC)), Cash()] * 600,
    ),
    "dataclasses": (tuple[Point, ...], (Point(0.5),) * 8),
    "map": (dict[int, Row], {index: Row(quantity=1) for index in range(40)}),
    "untyped": (dict[str, Any], {"page": {"text": PADDING * 8, "rows": [[1, None, {"a": 0.5}]] * 2000}}),
    "model_in_untyped": (dict[str, Any], {"order": make_order()}),
    "union_member": (Order | Cash, make_order()),
    "model_validator": (Totalled, Totalled(rows=make_order().rows, total=36)),
    "field_validator": (Counted, Counted(rows=make_order().rows, total=36)),
}


@pytest.mark.parametrize("case", SHAPES)
def test_large_value_of_each_shape_is_delivered_exactly_and_stored_once(local_engine, case):
    annotation, value = SHAPES[case]

    run, received = pass_through(local_engine, annotation, value, lambda value: None)

    assert received == [snapshot(TypeAdapter(annotation).validate_python(value))] * 2
    assert (
        max(len(local_engine.store.get_stored_payload(each)) for each in local_engine.journal(run.id)) < 2000
    )


@pytest.mark.parametrize(
    ("annotation", "change", "expected"),
    [
        (Order, set_last("quantity", -1), "rows.7.quantity"),
        (Order, set_last("note", 5), "rows.7.note"),
        (Order, lambda order: order.rows.append(None), "rows.8"),
        (Order, lambda order: setattr(order, "count", "many"), "count"),
        (Totalled, set_last("quantity", 9), "wrong total"),
        (Counted, set_last("quantity", 9), "wrong total"),
        (Counted, lambda order: setattr(order, "total", 0), "wrong total"),
    ],
)
def test_large_value_that_a_step_made_invalid_is_refused(local_engine, annotation, change, expected):
    value = annotation(rows=make_order().rows, total=36)

    run, received = pass_through(local_engine, annotation, value, change)

    assert (run.error.type, run.error.step, received) == ("ContractError", "apply_change", [])
    assert expected in run.error.message
