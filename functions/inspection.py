"""Tools for an agent that investigates an alarm on a machine. The plant's records are samples."""

from typing import Literal

from pydantic import BaseModel, Field

from handrail import Approval, tool

Machine = Literal["pump-1", "pump-2", "fan-1"]


class Alarm(BaseModel):
    machine: Machine
    complaint: str


class Reading(BaseModel):
    sensor: str
    value: float
    limit: float
    over_limit: bool


class Finding(BaseModel):
    condition: Literal["normal", "over_limit"]
    summary: str = Field(max_length=200)


LIMITS = {"bearing temperature, °C": 80.0, "vibration, mm/s": 7.1}
SENSORS = {"pump-1": (61.0, 2.4), "pump-2": (93.5, 9.8), "fan-1": (48.0, 3.1)}
REPAIRS = {"pump-2": ["March: bearing greased", "June: shaft realigned"], "fan-1": ["May: belt replaced"]}


def read_sensors(machine: Machine) -> list[Reading]:
    """Read a machine's sensors."""
    return [
        Reading(sensor=sensor, value=value, limit=limit, over_limit=value > limit)
        for (sensor, limit), value in zip(LIMITS.items(), SENSORS[machine], strict=True)
    ]


def past_repairs(machine: Machine) -> list[str]:
    """List a machine's past repairs."""
    return REPAIRS.get(machine, [])


@tool(approval=Approval("shutdown", roles=["supervisor"], timeout=3600))
def shut_down(machine: Machine, reason: Literal["overheating", "vibration"]) -> str:
    """Stop a machine that is unsafe to run. A supervisor has to agree."""
    return f"{machine} is stopped for {reason}"
