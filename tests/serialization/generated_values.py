"""Hypothesis strategies for (annotation, value) pairs, and a comparison that is independent of the codec."""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag, IntEnum, StrEnum
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Network
from itertools import count
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict, Union
from uuid import UUID
from zoneinfo import ZoneInfo

from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, RootModel, SerializeAsAny, create_model

from handrail import Sensitive

CLASS_NUMBERS = count()
FIELD_NAMES = ["a", "b", "c"]


class Status(Enum):
    OPEN = "open"
    BLOCKED = "blocked"


class Level(IntEnum):
    HIGH = 1


class Mode(StrEnum):
    FAST = "fast"


class Permission(Flag):
    READ = 1
    WRITE = 2


ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=1), "CET"), ZoneInfo("Europe/Berlin")])
TEXTS = st.sampled_from(["open", "fast", "$meta", "$value", "1"]) | st.text(max_size=4)
KEY_TYPES = [
    (str, TEXTS),
    (int, st.integers()),
    (bool, st.booleans()),
    (bytes, st.binary(max_size=4)),
    (date, st.dates()),
    (UUID, st.uuids()),
    (Status, st.sampled_from(Status)),
    (Level, st.sampled_from(Level)),
    (Mode, st.sampled_from(Mode)),
    (PurePosixPath, st.sampled_from(["a/b", "/"]).map(PurePosixPath)),
    (IPv4Address, st.ip_addresses(v=4)),
]
SCALAR_TYPES = [
    *KEY_TYPES,
    (type(None), st.none()),
    (float, st.floats()),
    (complex, st.complex_numbers(allow_nan=False, allow_infinity=False)),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (Fraction, st.fractions()),
    (datetime, st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1), timezones=ZONES)),
    (time, st.times(timezones=ZONES)),
    (timedelta, st.timedeltas(timedelta(days=-999), timedelta(days=999))),
    (IPv6Network, st.just(IPv6Network("2001:db8::/32"))),
    (Permission, st.sampled_from([Permission.READ, Permission.READ | Permission.WRITE])),
    (Literal[Status.OPEN, "closed"], st.sampled_from([Status.OPEN, "closed"])),
]


def make_class_name():
    return f"Generated{next(CLASS_NUMBERS)}"


@st.composite
def generate_container_types(draw, inner):
    (item, items), (key, keys) = draw(inner), draw(st.sampled_from(KEY_TYPES))
    other, others = draw(inner)
    lists, dicts = st.lists(items, max_size=2), st.dictionaries(keys, items, max_size=2)
    options = [
        (Any, items),
        (Sensitive[item], items),
        (Union[item, other], items | others),  # noqa: UP007
        (list[item], lists),
        (tuple[item, other], st.tuples(items, others)),
        (deque[item], lists.map(lambda members: deque(members, maxlen=5))),
        (dict[key, item], dicts),
        (OrderedDict[key, item], dicts.map(OrderedDict)),
        (set[key], st.sets(keys, max_size=2)),
        (frozenset[key], st.frozensets(keys, max_size=2)),
        (Any, st.lists(keys, max_size=2).map(Counter)),
        (Any, dicts.map(lambda members: defaultdict(list, members))),
    ]
    return draw(st.sampled_from(options))


@st.composite
def model_types(draw, inner):
    fields = draw(st.dictionaries(st.sampled_from(FIELD_NAMES), inner, min_size=1))
    definitions, required, optional = {}, {}, {}
    for name, (annotation, instances) in fields.items():
        options = draw(
            st.sampled_from([{}, {"alias": name.upper()}, {"exclude_if": lambda value: not value}])
        )
        if has_default := draw(st.booleans()):
            options = options | {"default": None}
        definitions[name] = Annotated[annotation | None if has_default else annotation, Field(**options)]
        (optional if has_default else required)[name] = instances
    extra = draw(st.sampled_from(["ignore", "allow", "forbid"]))
    if extra == "allow":
        optional["extra_field"] = draw(inner)[1]
    config = ConfigDict(extra=extra, validate_by_name=True)
    base = create_model(make_class_name(), __config__=config, **definitions)
    namespace = {
        "__annotations__": {"added": int},
        "added": 0,
        "_note": PrivateAttr(None),
        "__module__": __name__,
    }
    subclass = type(make_class_name(), (base,), namespace)

    def build_subclass(arguments, note):
        instance = subclass(**arguments, added=1)
        instance._note = note
        return instance

    arguments = st.fixed_dictionaries(required, optional=optional)
    instances = arguments.map(lambda given: base(**given))
    if draw(st.booleans()):
        instances |= st.builds(build_subclass, arguments, draw(inner)[1])
    return draw(st.sampled_from([base, SerializeAsAny[base]])), instances


@st.composite
def generate_other_record_types(draw, inner):
    (first, firsts), (second, seconds) = draw(inner), draw(inner)
    name, kind = make_class_name(), draw(st.sampled_from(["dataclass", "named_tuple", "typed_dict", "root"]))
    if kind == "typed_dict":
        instances = st.fixed_dictionaries({"a": firsts}, optional={"b": seconds})
        return TypedDict(name, {"a": first, "b": NotRequired[second]}), instances
    if kind == "root":
        root = type(name, (RootModel[list[first]],), {"__module__": __name__})
        return root, st.lists(firsts, max_size=2).map(root)
    make_class = dataclasses.make_dataclass if kind == "dataclass" else NamedTuple
    record = make_class(name, [("a", first), ("b", second)])
    return record, st.builds(record, firsts, seconds)


def generate_nested_types(inner):
    return inner | generate_container_types(inner) | model_types(inner) | generate_other_record_types(inner)


@st.composite
def generate_typed_values(draw):
    annotation, instances = draw(generate_nested_types(generate_nested_types(st.sampled_from(SCALAR_TYPES))))
    return annotation, draw(instances)


def snapshot(value):
    """Equal for two values only if they agree in type, value, set fields and private attributes."""
    if isinstance(value, BaseModel):
        parts = dict(value), value.model_fields_set, value.__pydantic_private__
        return type(value), snapshot(parts)
    if dataclasses.is_dataclass(value):
        return type(value), snapshot(vars(value))
    if isinstance(value, dict):
        pairs = [(snapshot(key), snapshot(item)) for key, item in value.items()]
        return type(value), sorted(pairs, key=repr), getattr(value, "default_factory", None)
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(snapshot, value), key=repr)
    if isinstance(value, list | tuple | deque):
        return type(value), list(map(snapshot, value)), getattr(value, "maxlen", None)
    return type(value), repr(value)
