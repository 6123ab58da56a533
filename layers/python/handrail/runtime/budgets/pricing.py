"""Finds the price that a budget applies to a model."""

from collections.abc import Sequence

from handrail.errors import HandrailError
from handrail.models.prices import ModelPrice, find_pricing
from handrail.runtime.budgets.limits import Limits
from handrail.runtime.frame import Frame


class UnknownPriceError(HandrailError):
    """A dollar limit applies, but the model's price is unknown."""


def get_pricing(frame: Frame, model: str) -> ModelPrice | None:
    budgets = [limits for _, limits in frame.node.budgets]
    pricing = find_declared_pricing(budgets, model)
    if not pricing and any(limits.dollars is not None for limits in budgets):
        raise UnknownPriceError(describe_unknown_price(model))
    return pricing


def find_declared_pricing(budgets: Sequence[Limits], model: str) -> ModelPrice | None:
    return find_pricing(model, {name: price for limits in budgets for name, price in limits.prices.items()})


def describe_unknown_price(model: str) -> str:
    return (
        f'a dollar limit applies, but the price of "{model}" is not known. Give it in dollars per million '
        f'input and output tokens: Budget(..., prices={{"{model}": (3.0, 15.0)}}).'
    )
