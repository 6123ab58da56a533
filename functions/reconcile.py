"""Reconciles a ledger with a bank statement."""

import csv
import datetime
import io
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel

from handrail import Context, step

Book = Literal["ledger", "statement"]
Currency = Literal["CNY", "EUR", "GBP", "USD"]

COLUMNS = ("date", "reference", "amount")
CURRENCY_SYMBOLS = {"CNY": "CNY|RMB|¥|元", "EUR": "EUR|€", "GBP": "GBP|£", "USD": r"USD|US\$|\$"}
AMOUNT_PATTERN = re.compile(r"[-+]?([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d{1,2})?")


class Books(BaseModel):
    """Two CSV texts with the columns date, reference and amount."""

    ledger: str
    statement: str
    currency: Currency = "CNY"


class Line(BaseModel):
    book: Book
    line: int
    date: str
    reference: str
    amount: str


class Entry(BaseModel):
    book: Book
    line: int
    date: datetime.date
    reference: str
    amount: Decimal


class Unreadable(BaseModel):
    book: Book
    line: int
    problem: str


class Cleaned(BaseModel):
    entries: list[Entry]
    unreadable: list[Unreadable]


class Matched(BaseModel):
    pairs: list[tuple[Entry, Entry]]  # from the ledger, from the statement
    unmatched: list[Entry]


class Difference(BaseModel):
    kind: Literal["amounts_differ", "only_in_ledger", "only_in_statement"]
    reference: str
    ledger: Decimal | None = None
    statement: Decimal | None = None


class Report(BaseModel):
    balanced: bool
    currency: Currency
    agreed: int
    gap: Decimal  # the statement's total less the ledger's, without the unreadable lines
    differences: list[Difference]
    unreadable: list[Unreadable]


@step
def read(books: Books) -> list[Line]:
    return [*read_book("ledger", books.ledger), *read_book("statement", books.statement)]


@step
def clean(lines: list[Line], ctx: Context) -> Cleaned:
    """Parse dates and amounts. Lines that fail to parse are returned in `unreadable`."""
    currency, cleaned = ctx.input.currency, Cleaned(entries=[], unreadable=[])
    for line in lines:
        try:
            date, amount = datetime.date.fromisoformat(line.date), parse_amount(line.amount, currency)
        except ValueError as error:
            cleaned.unreadable.append(Unreadable(book=line.book, line=line.line, problem=str(error)))
        else:
            cleaned.entries.append(Entry(**{**dict(line), "date": date, "amount": amount}))
    return cleaned


@step
def match(cleaned: Cleaned) -> Matched:
    """Pair equal amounts first, so that instalments that share a reference are matched correctly."""
    agreeing, remaining = pair_entries(
        cleaned.entries, lambda entry: (entry.reference.upper() or entry.date, entry.amount)
    )
    differing, remaining = pair_entries(
        remaining, lambda entry: entry.reference.upper() or (entry.book, entry.line)
    )
    return Matched(pairs=agreeing + differing, unmatched=remaining)


@step
def report(matched: Matched, ctx: Context) -> Report:
    differences = [
        Difference(
            kind="amounts_differ",
            reference=ledger_entry.reference,
            ledger=ledger_entry.amount,
            statement=statement_entry.amount,
        )
        for ledger_entry, statement_entry in matched.pairs
        if ledger_entry.amount != statement_entry.amount
    ]
    agreed, unreadable = len(matched.pairs) - len(differences), ctx.output_of(clean).unreadable
    differences += [
        Difference(kind="only_in_ledger", reference=entry.reference, ledger=entry.amount)
        if entry.book == "ledger"
        else Difference(kind="only_in_statement", reference=entry.reference, statement=entry.amount)
        for entry in matched.unmatched
    ]
    gap = Decimal("0.00")
    for difference in differences:
        gap += (difference.statement or 0) - (difference.ledger or 0)
    return Report(
        balanced=not differences and not unreadable,
        currency=ctx.input.currency,
        agreed=agreed,
        gap=gap,
        differences=differences,
        unreadable=unreadable,
    )


def read_book(book: Book, text: str) -> list[Line]:
    rows = csv.reader(
        io.StringIO(text.removeprefix("\ufeff"), newline=""), skipinitialspace=True, strict=True
    )
    nonempty_rows = ([cell.strip() for cell in row] for row in rows if "".join(row).strip())
    header = [name.lower() for name in next(nonempty_rows, [])]
    if missing := [column for column in COLUMNS if column not in header]:
        raise ValueError(f"the {book} needs a comma-separated header row with: {', '.join(missing)}")
    lines = []
    for row in nonempty_rows:
        if len(row) != len(header):
            raise ValueError(
                f"line {rows.line_num} of the {book} has {len(row)} cells under {len(header)} headings. "
                "Put quotes around an amount that has a comma."
            )
        cells = {column: row[header.index(column)] for column in COLUMNS}
        lines.append(Line(book=book, line=rows.line_num, **cells))
    return lines


def parse_amount(text: str, currency: Currency) -> Decimal:
    """Reads "¥1,234.56", "-1234.56元" and the accountant's "(120.00)"."""
    normalized, symbols = unicodedata.normalize("NFKC", text).replace("−", "-"), CURRENCY_SYMBOLS[currency]
    normalized = re.sub(
        rf"^([-+(]?)(?:{symbols})\s*|\s*(?:{symbols})(?=\)?$)", r"\1", normalized, count=1
    ).strip()
    normalized = re.sub(r"^\((.*)\)$", r"-\1", normalized)
    if not AMOUNT_PATTERN.fullmatch(normalized):
        raise ValueError(f'"{text}" is not an amount in {currency} written like 1,234.56')
    return Decimal(normalized.replace(",", ""))


def pair_entries(
    entries: list[Entry], key: Callable[[Entry], Hashable]
) -> tuple[list[tuple[Entry, Entry]], list[Entry]]:
    """Pair each ledger entry with the first unpaired statement entry of equal `key`; also return the rest."""
    unpaired: defaultdict[Hashable, deque[Entry]] = defaultdict(deque)
    for entry in entries:
        if entry.book == "statement":
            unpaired[key(entry)].append(entry)
    pairs = [
        (ledger_entry, unpaired[key(ledger_entry)].popleft())
        for ledger_entry in entries
        if ledger_entry.book == "ledger" and unpaired[key(ledger_entry)]
    ]
    paired_keys = {(entry.book, entry.line) for pair in pairs for entry in pair}
    return pairs, [entry for entry in entries if (entry.book, entry.line) not in paired_keys]
