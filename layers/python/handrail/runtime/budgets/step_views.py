"""What `Context` returns about budgets. Unlike the accounting, it does not import the model layer."""

from dataclasses import dataclass
from typing import NamedTuple


class RemainingBudget(NamedTuple):
    """The remainder of the tightest budget, by measure. A measure with no limit is infinite."""

    tokens: float
    dollars: float
    calls: float
    seconds: float


@dataclass
class ReservedCall:
    """A reserved model call. It is charged in full unless `report_usage` is called."""

    input_tokens: int
    output_tokens: int
    cost: float | None = None

    def report_usage(self, input_tokens: int, output_tokens: int, cost: float | None = None) -> None:
        """Set what the call is charged when its block ends.

        Args:
            input_tokens: The number of input tokens.
            output_tokens: The number of output tokens.
            cost: The cost in dollars. If None, it is computed from the model's price.

        Raises:
            ValueError: An argument is negative.
        """
        validate_usage(input_tokens, output_tokens, cost)
        self.input_tokens, self.output_tokens, self.cost = input_tokens, output_tokens, cost


def validate_usage(input_tokens: int, output_tokens: int, cost: float | None) -> None:
    if min(input_tokens, output_tokens, cost or 0) < 0:
        raise ValueError(
            "tokens and cost cannot be negative; "
            f"got input_tokens={input_tokens}, output_tokens={output_tokens}, cost={cost}"
        )
