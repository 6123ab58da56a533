"""AWS list prices, and the rules that convert usage to billed units."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

AS_OF = "January 2027, US East, on demand, without free tiers"
_GB = 2**30
# unit: (description, dollars per unit)
PRICES = {
    "transitions": ("Step Functions Standard transitions", 25e-6),
    "express_runs": ("Step Functions Express executions", 1e-6),
    "express_gb_seconds": ("Step Functions Express GB-seconds", 0.00001667),
    "invocations": ("Lambda requests", 0.2e-6),
    "gb_seconds": ("Lambda GB-seconds (Arm)", 0.0000133334),
    "write_units": ("DynamoDB write units", 0.625e-6),
    "read_units": ("DynamoDB read units", 0.125e-6),
    "events": ("EventBridge events", 1e-6),
    "queue_requests": ("SQS requests", 0.4e-6),
    "notifications": ("SNS messages", 0.5e-6),
    "s3_writes": ("S3 writes", 5e-6),
    "s3_reads": ("S3 reads", 0.4e-6),
    "log_bytes": ("CloudWatch log bytes, metrics included", 0.5 / _GB),
}
REQUEST_SECONDS = 0.008  # assumed for each AWS call that a function makes

_EXPRESS_GB = 64 / 1024
_LOG_EVENT_BYTES = 26  # added to each line
_PLATFORM_LOG_BYTES = 340  # Lambda's own START, END and REPORT lines


class Usage(defaultdict[str, float]):
    """Amounts by the units of PRICES."""

    def __init__(self) -> None:
        super().__init__(float)

    def add(self, amounts: Mapping[str, float]) -> None:
        for unit, amount in amounts.items():
            self[unit] += amount

    def invoke(self, count: float = 1) -> None:
        self.add({"invocations": count, "log_bytes": count * _PLATFORM_LOG_BYTES})

    def compute(self, megabytes: int, requests: float, cpu_seconds: float = 0) -> float:
        """Add the GB-seconds of `requests` AWS calls plus `cpu_seconds`, and return the duration."""
        seconds = cpu_seconds + requests * REQUEST_SECONDS
        self["gb_seconds"] += seconds * megabytes / 1024
        return seconds

    def execute(self, express: bool, states: int, seconds: float) -> None:
        if express:
            self.add({"express_runs": 1, "express_gb_seconds": math.ceil(seconds * 10) / 10 * _EXPRESS_GB})
        else:
            self["transitions"] += states + 2  # its start and end count too

    def log(self, lines: Iterable[str]) -> None:
        self["log_bytes"] += sum(len(line.encode()) + _LOG_EVENT_BYTES for line in lines)

    @property
    def dollars(self) -> float:
        return sum(amount * PRICES[unit][1] for unit, amount in self.items())


def count_write_units(size: int) -> int:
    return max(math.ceil(size / 1024), 1)


def count_read_units(size: int) -> int:
    return max(math.ceil(size / 4096), 1)
