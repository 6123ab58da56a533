"""Guards and actions of the `prescription` state machine.

All prescriptions share one stock. A SQLite file simulates the pharmacy's system; on AWS, where each
Lambda instance would have a file of its own, give `stock_database` a shared database instead.
"""

import os
import sqlite3
import tempfile
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from handrail import Context, Sensitive, resource
from handrail.errors import NeedsHumanError


class Prescription(BaseModel):
    patient: Sensitive[str]
    medicine: str
    quantity: int = Field(gt=0)
    doctor: str | None = None
    pharmacist: str | None = None


# One claim for each prescription, which makes the actions idempotent.
TABLES = """
CREATE TABLE IF NOT EXISTS delivered (medicine TEXT PRIMARY KEY, units INTEGER);
CREATE TABLE IF NOT EXISTS claims (prescription TEXT PRIMARY KEY, medicine TEXT, units INTEGER, status TEXT);
CREATE VIEW IF NOT EXISTS available AS
    SELECT medicine, delivered.units - coalesce(sum(claims.units), 0) AS units
    FROM delivered LEFT JOIN claims USING (medicine) GROUP BY medicine;
INSERT OR IGNORE INTO delivered VALUES ('amoxicillin 500 mg', 12000), ('aspirin', 100);
"""


@resource
def stock_database() -> sqlite3.Connection:
    path = os.environ.get("STOCK_DB") or Path(tempfile.gettempdir(), "handrail-stock.db")
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript(TABLES)
    return connection


Stock = Annotated[sqlite3.Connection, stock_database]


def enough_stock(prescription: Prescription, stock: Stock) -> bool:
    query = "SELECT 1 FROM available WHERE medicine = ? AND units >= ?"
    return bool(stock.execute(query, (prescription.medicine, prescription.quantity)).fetchall())


def note_doctor(prescription: Prescription, ctx: Context) -> Prescription:
    return prescription.model_copy(update={"doctor": ctx.event.user_id})


def note_pharmacist(prescription: Prescription, ctx: Context) -> Prescription:
    return prescription.model_copy(update={"pharmacist": ctx.event.user_id})


def reserve_stock(prescription: Prescription, ctx: Context, stock: Stock) -> None:
    """Recheck the stock in the INSERT, since a concurrent prescription may also have passed the guard."""
    stock.execute(
        "INSERT OR IGNORE INTO claims SELECT :id, medicine, :units, 'reserved' FROM available "
        "WHERE medicine = :medicine AND units >= :units",
        {"id": ctx.run_id, "medicine": prescription.medicine, "units": prescription.quantity},
    )
    if not stock.execute("SELECT 1 FROM claims WHERE prescription = ?", (ctx.run_id,)).fetchall():
        raise NeedsHumanError(f"{prescription.medicine} ran out; retry after the next delivery")


def take_from_stock(ctx: Context, stock: Stock) -> None:
    stock.execute("UPDATE claims SET status = 'dispensed' WHERE prescription = ?", (ctx.run_id,))


def release_stock(ctx: Context, stock: Stock) -> None:
    stock.execute("DELETE FROM claims WHERE prescription = ?", (ctx.run_id,))
