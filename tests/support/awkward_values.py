"""A workflow that passes values which serialization tends to alter, and can fail between its steps."""

import os
from dataclasses import dataclass, fields, is_dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from handrail import Chain, Context, Workflow


class Colour(Enum):
    RED = "红"


class Level(IntEnum):
    HIGH = 3


@dataclass
class Inner:
    levels: dict[Colour, list[Level]]
    pair: tuple[int, Decimal]


class Awkward(BaseModel):
    decimals: list[Decimal]
    floats: list[float]
    moments: list[datetime]
    inner: Inner
    id: UUID
    blob: bytes
    text: str
    untyped: dict[str, Any]
    bulk: str


def build_edge_case_values(megabytes: int) -> Awkward:
    return Awkward(
        decimals=[Decimal("1.50"), Decimal("0.1234567890123456789012345678901234567890123"), Decimal("1E+3")],
        floats=[0.1 + 0.2, 1.0, -0.0, 5e-324, 1e308, float("inf")],
        moments=[
            datetime(2026, 3, 1, 9, 30, 0, 123456, ZoneInfo("Asia/Shanghai")),
            datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
            datetime(2026, 3, 1, tzinfo=timezone(timedelta(hours=5, minutes=45))),
        ],
        inner=Inner({Colour.RED: [Level.HIGH]}, (2**70, Decimal("-0.00"))),
        id=UUID(int=17),
        blob=bytes(range(256)),
        text="违约金按日万分之五计算 🧾 \x00",
        untyped={
            "price": Decimal("9.90"),
            "day": date(2026, 3, 1),
            "$decimal": {"$bytes": "no tag"},
            "n": 1.0,
        },
        bulk="0123456789abcdef" * (megabytes * 2**16),
    )


def describe_exactly(value: Any) -> Any:
    """Equality would pass 1.0 for 1 and UTC for Shanghai; types and reprs do not."""
    if isinstance(value, BaseModel):
        return {name: describe_exactly(field_value) for name, field_value in value}
    if is_dataclass(value):
        return {field.name: describe_exactly(getattr(value, field.name)) for field in fields(value)}
    return type(value), value if isinstance(value, str) else repr(value)


def check(value: Awkward, ctx: Context) -> Awkward:
    if not os.environ.get("AWKWARD_GO_ON"):
        raise RuntimeError("not yet")
    expected = describe_exactly(build_edge_case_values(ctx.input))
    for received in (value, ctx.output_of(build_edge_case_values)):
        assert [
            name for name, field_value in describe_exactly(received).items() if field_value != expected[name]
        ] == []
    return value


flow = Workflow("awkward", Chain(build_edge_case_values, check))
