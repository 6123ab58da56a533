"""A prescription's life cycle, from draft to dispensed, with every transition audited."""

from functions.prescription import (
    Prescription,
    enough_stock,
    note_doctor,
    note_pharmacist,
    release_stock,
    reserve_stock,
    take_from_stock,
)
from handrail import StateMachine, Workflow

prescription = Workflow(
    "prescription",
    StateMachine.load(
        "prescription.yaml",
        data=Prescription,
        guards=[enough_stock],
        actions=[note_doctor, note_pharmacist, reserve_stock, take_from_stock, release_stock],
    ),
)
