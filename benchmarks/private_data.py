"""What Sensitive fields add to storing a value, at growing sizes: python benchmarks/private_data.py"""

from statistics import median
from timeit import repeat

from pydantic import BaseModel

from handrail import Sensitive
from handrail.serialization.contracts import get_contract


class Plain(BaseModel):
    note: str
    iban: str


class Private(BaseModel):
    note: str
    iban: Sensitive[str]


def time_serialization(model_class: type[BaseModel], size: int) -> float:
    contract = get_contract(list[model_class])
    rows = [
        model_class(note=f"invoice {n} for the kitchen floor", iban=f"GB29NWBK{n:014}") for n in range(size)
    ]
    return median(repeat(lambda: contract.serialize(rows), number=1, repeat=7))


if __name__ == "__main__":
    for size in (1, 100, 10_000, 100_000):
        plain, private = time_serialization(Plain, size), time_serialization(Private, size)
        print(f"{size:>7} rows: {private / size * 1e6:6.1f} us a row, {private / plain:.1f}x the plain time")
