"""`handrail limits`: the use and queue lengths of budgets and limits."""

from typing import TYPE_CHECKING

from handrail.cli.arguments import Arg, CommandGroup, define_count
from handrail.cli.session import Session

if TYPE_CHECKING:
    from handrail.engines.parts.limit_queries import LimitStatus

commands = CommandGroup()


@commands.add(
    "limits",
    Arg("name", nargs="?", metavar="NAME", help="only the budget or limit with this name"),
    Arg("--key", metavar="VALUE", action="append", help="only this key; repeat it for the parts of a tuple"),
    define_count("--limit", 100, "the maximum number of rows"),
)
def list_limits(cli: Session, name: str | None, key: list[str] | None, limit: int) -> None:
    """Show the use and queue length of windowed budgets, rate limits and concurrency limits.

    Keys are stored and shown as digests; --key finds the rows of one.
    """
    key_value = key and (key[0] if len(key) == 1 else tuple(key))
    statuses = cli.engine.limits(name=name, key=key_value, limit=limit + 1)
    cli.print_table(
        [vars(status) for status in statuses[:limit]],
        ("NAME", "KEY", "LIMIT", "USED", "RESERVED", "WAITING", "RESETS"),
        map(_format_row, statuses[:limit]),
        "No matching budget or limit is in use." if name or key else "No budget or limit is in use.",
    )
    if len(statuses) > limit:
        cli.print_warning(f"There are more than {limit}; raise --limit to see them.")


def _format_row(status: LimitStatus) -> tuple[str, ...]:
    period = f"{status.per:g} s" if isinstance(status.per, int | float) else status.per
    percent = f" ({status.used / status.limit:.0%})" if status.limit else ""
    return (
        status.name,
        status.key or "",
        f"{_format_amount(status.limit)} {status.measure}" + (f" per {period}" if period else ""),
        _format_amount(status.used) + percent,
        _format_amount(status.reserved) if status.reserved else "",
        str(status.waiting),
        f"{status.resets_at:%Y-%m-%d %H:%M} UTC" if status.resets_at else "",
    )


def _format_amount(amount: float) -> str:
    return f"{amount:,.6f}".rstrip("0").removesuffix(".")
