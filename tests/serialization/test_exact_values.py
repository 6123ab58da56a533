"""A step receives the validated output of the step before it, in value, type and set fields."""

import re
import threading
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any

import pytest
from hypothesis import HealthCheck, given, settings
from pydantic import (
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    PlainSerializer,
    PrivateAttr,
    SerializeAsAny,
    TypeAdapter,
    computed_field,
    model_serializer,
    model_validator,
)

from handrail import Actor, Approval, Chain, Context, Gathered, LocalEngine, Swarm, WaitFor, Workflow, step
from tests.serialization.generated_values import Status, generate_typed_values, snapshot

MANAGER = Actor("manager-1", ("manager",))


def pass_value(engine, annotation, value, reader=None):
    """Return the run, and what the next step received both directly and after a resume."""
    received = []

    def consume(value):
        received.append(value)
        if len(received) == 1:
            raise ConnectionError("the first attempt fails")

    produce = step(lambda _: value, name="produce", input=Any, output=annotation)
    run = engine.run(
        Workflow("values", Chain(produce, step(consume, input=reader or annotation, output=None)))
    )
    return (engine.resume(run.id) if received else run), received


def test_codec_delivers_generated_values_exactly(tmp_path):
    @settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(generate_typed_values())
    def check_delivery(typed_value):
        annotation, value = typed_value
        expected = snapshot(TypeAdapter(annotation).validate_python(value, by_name=True))
        run, received = pass_value(engine, annotation, value)
        assert run.error is None
        assert list(map(snapshot, received)) == [expected, expected]

    with LocalEngine(tmp_path / "runs.db") as engine:
        check_delivery()


class Patch(BaseModel):
    email: str | None = None
    phone: str | None = None


class Account(BaseModel):
    id: str = Field(alias="uuid")
    legacy_id: str = Field(alias="id")


class SwappedAliases(BaseModel):
    first: int = Field(alias="second")
    second: int = Field(alias="first")


class NestedAlias(BaseModel):
    tags: list[str] = Field(validation_alias="all_tags")
    primary: str = Field(validation_alias=AliasPath("tags", 0))


class Quota(BaseModel):
    limit: int | None = 100

    @model_serializer(mode="wrap")
    def omit_none(self, handler):
        return {key: value for key, value in handler(self).items() if value is not None}


class User(BaseModel):
    name: str


class StoredUser(User):
    password_hash: str


class OtherUser(BaseModel):
    name: str


class Session(BaseModel):
    user: User
    _attempts: int = PrivateAttr(0)

    @computed_field
    def greeting(self) -> str:
        return f"Hello {self.user.name}"


class Money(BaseModel):
    amount: int
    currency: str = "EUR"

    @model_serializer
    def format_text(self):
        return f"{self.amount} {self.currency}"

    @model_validator(mode="before")
    @classmethod
    def parse_text(cls, given):
        return dict(zip(cls.model_fields, given.split(), strict=True)) if isinstance(given, str) else given


class Envelope(BaseModel):
    body: Json[list[Patch]]


class OneChange(Patch):
    @model_validator(mode="after")
    def require_one_field(self):
        assert len(self.model_fields_set) == 1
        return self


@dataclass
class Box:
    content: Any


def make_session():
    session = Session(user=StoredUser(name="a", password_hash="5f4dcc3b"))
    session._attempts = 2
    return session


CommaSeparated = Annotated[
    list[str],
    BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given),
    PlainSerializer(",".join),
]
EXACT_CASES = {
    "unset_fields": (list[Patch], [Patch(email="a@example.com"), Patch(phone=None)]),
    "many_rows": (list[Patch], [Patch(email="a"), Patch(), Patch(email="b", phone="c")] * 4),
    "many_untyped_rows": (
        list[dict],
        [{"id": 1, "status": "open"}] * 9 + [{"id": 1.0, "status": Status.OPEN}],
    ),
    "alias_of_another_field": (Account, Account(uuid="u-1", id="17")),
    "swapped_aliases": (list[SwappedAliases], [SwappedAliases(first=1, second=2)]),
    "alias_path": (NestedAlias, NestedAlias(all_tags=["a"], tags=["b"])),
    "enum_or_text": (list[Status | str], [Status.BLOCKED, "blocked"]),
    "omitted_none": (Quota, Quota(limit=None)),
    "serialize_as_any": (list[SerializeAsAny[User]], [StoredUser(name="a", password_hash="b")]),
    "subclass_and_private_attribute": (Session, make_session()),
    "union_of_equal_fields": (list[User | OtherUser], [OtherUser(name="a"), User(name="b")]),
    "model_as_text": (Money, Money(amount=5)),
    "list_as_text": (CommaSeparated, ["a", "b"]),
    "json_field": (Envelope, Envelope(body='[{"email": "a@example.com"}]')),
    "validator_of_set_fields": (list[OneChange], [OneChange(phone=None)]),
    "untyped": (dict, {"box": Box(Patch(email="a")), "groups": defaultdict(list, a=[Status.OPEN])}),
}


@pytest.mark.parametrize("case", EXACT_CASES)
def test_codec_delivers_edge_case_values_exactly(local_engine, case):
    annotation, value = EXACT_CASES[case]

    run, received = pass_value(local_engine, annotation, value)

    assert run.error is None
    assert list(map(snapshot, received)) == [snapshot(value)] * 2


class Rounded(BaseModel):
    rate: Annotated[Decimal, PlainSerializer(lambda rate: round(rate, 1))]


class Connected(BaseModel):
    _lock: Any = None


def make_connected():
    connected = Connected()
    connected._lock = threading.Lock()
    return connected


@pytest.mark.parametrize(
    ("annotation", "value", "field"),
    [
        (list[Rounded], [Rounded(rate="1.26")], "0.rate"),
        (CommaSeparated, ["a,b"], ""),
        (Connected, make_connected(), "_lock"),
        (dict, {"counts": defaultdict(lambda: 1)}, "counts"),
    ],
)
def test_codec_rejects_an_inexact_value_and_names_the_field(local_engine, annotation, value, field):
    run, received = pass_value(local_engine, annotation, value)

    assert (run.error.type, run.error.step, received) == ("ContractError", "produce", [])
    assert f"would come back changed at {field}".removesuffix(" at ") in run.error.message


def test_codec_converts_defaults_and_assigned_fields(local_engine):
    class Priority(Enum):
        HIGH = "high"

    class Ticket(BaseModel):
        cost: float = 0
        priority: Priority | None = None
        patch: Patch | None = None
        _lock: Any = PrivateAttr(default_factory=threading.Lock)

    ticket = Ticket().model_copy(update={"priority": "high", "patch": {"email": "a"}})

    _, [direct, resumed] = pass_value(local_engine, Ticket, ticket)

    expected = {"cost": 0.0, "priority": Priority.HIGH, "patch": Patch(email="a")}
    assert snapshot(dict(direct)) == snapshot(dict(resumed)) == snapshot(expected)
    assert resumed.model_fields_set == {"priority", "patch"}


def test_codec_fits_a_stored_class_to_another_reader(local_engine):
    class Contact(BaseModel):
        model_config = ConfigDict(extra="forbid")
        email: str | None = None
        phone: str | None = None

    value = {"first": Patch(email="a")}

    assert pass_value(local_engine, dict, value, dict[str, Contact])[1][1]["first"].model_fields_set == {
        "email"
    }
    assert pass_value(local_engine, Any, Patch(email="a"), dict)[1][1] == {"email": "a", "phone": None}


def test_json_output_shows_unset_fields_and_omits_subclass_fields(engine):
    def load_records() -> tuple[Patch, Session]:
        return Patch(email="a"), make_session()

    run = engine.run(Workflow("shown", load_records))

    assert run.as_json()["output"] == [{"email": "a", "phone": None}, {"user": {"name": "a"}}]
    assert snapshot(run.output) == snapshot(load_records())


def test_set_fields_survive_input_events_edits_and_fan_out(engine):
    def list_patches(patch: Patch) -> list[Patch]:
        return [patch]

    def forward_patch(patch: Patch) -> Patch:
        return patch

    def take_first(gathered: Gathered[Patch]) -> Patch:
        return gathered.results[0]

    def list_set_fields(event: Patch, ctx: Context) -> list[list[str]]:
        patches = ctx.input, ctx.output_of(take_first), ctx.output_of(approved), event
        return [sorted(patch.model_fields_set) for patch in patches]

    approved = step(lambda patch: patch, name="approved", input=Patch, output=Patch)
    gate, wait = Approval("check", roles=["manager"]), WaitFor("changed", payload=Patch)
    flow = Chain(Swarm(list_patches, forward_patch, take_first), gate, approved, wait, list_set_fields)

    run = engine.run(Workflow("patches", flow), Patch(email="a"))
    engine.approve(engine.tasks()[0].id, edits={"email": "b"}, actor=MANAGER)
    run = engine.send(run.id, "changed", Patch(phone=None))

    assert run.output == [["email"], ["email"], ["email"], ["phone"]]


@pytest.mark.parametrize("nested", [False, True])
def test_approval_edit_keeps_subclass_fields_and_private_attributes(local_engine, nested):
    value, annotation = (make_session(), Session) if nested else (make_session().user, User)
    edits = {"user": {"name": "b"}} if nested else {"name": "b"}
    local_engine.run(Workflow("users", Approval("check", roles=["manager"]), input=annotation), value)

    run = local_engine.approve(local_engine.tasks()[0].id, edits=edits, actor=MANAGER)

    (value.user if nested else value).name = "b"
    assert snapshot(run.output) == snapshot(value)
    assert "password_hash" not in str(run.as_json())


def test_pattern_whose_flags_would_be_lost_is_refused(engine):
    def compile_pattern(text: str) -> re.Pattern[str]:
        return re.compile(text, re.IGNORECASE if text == "flags" else 0)

    workflow = Workflow("patterns", compile_pattern)

    assert engine.run(workflow, "plain").output == re.compile("plain")
    assert engine.run(workflow, "flags").error.type == "ContractError"
