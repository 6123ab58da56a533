"""Computes the cost of a model call from declared prices, or the list prices of genai-prices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from handrail.models.base import NO_CACHE_USAGE, CacheUsage
from handrail.models.catalog import PROVIDERS

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

Pricing = Callable[[int, int], float]  # dollars for (input tokens, output tokens)

_SAMPLE_TOKENS = 1000  # below every price tier


@dataclass(frozen=True)
class ModelPrice:
    """The price of one model: its `declared` prices if there are any, and otherwise those of `listing`."""

    listing: PriceCalculation | None
    declared: tuple[float, ...] = ()

    def __call__(self, input_tokens: int, output_tokens: int, cache: CacheUsage = NO_CACHE_USAGE) -> float:
        """Return the cost of a call in dollars. `input_tokens` includes those of `cache`."""
        if not self.declared:
            return self._compute_list_cost(input_tokens, output_tokens, cache)
        per_input, per_output, *per_cache = self.declared
        cost = (
            input_tokens - cache.read_tokens - cache.write_tokens
        ) * per_input + output_tokens * per_output
        if any(cache):
            read, write, long_write = (per_input * ratio for ratio in self._list_cache_ratios)
            if per_cache:
                read, write, long_write = per_cache[0], per_cache[1], per_cache[1]
            short_write_tokens = cache.write_tokens - cache.long_write_tokens
            cost += (
                cache.read_tokens * read + short_write_tokens * write + cache.long_write_tokens * long_write
            )
        return cost / 1e6

    def compute_max_cost(self, input_tokens: int, output_tokens: int, *, long_retention: bool) -> float:
        """Return the cost if all input is written to the cache, or if none is, whichever is higher."""
        written = CacheUsage(0, input_tokens, input_tokens if long_retention else 0)
        return max(self(input_tokens, output_tokens), self(input_tokens, output_tokens, written))

    @cached_property
    def _list_cache_ratios(self) -> list[float]:
        """The list prices of a cache read, write and long write, relative to that of plain input."""
        count = _SAMPLE_TOKENS
        plain_cost = self._compute_list_cost(count, 0, NO_CACHE_USAGE) if self.listing else 0
        samples = CacheUsage(count), CacheUsage(0, count), CacheUsage(0, count, count)
        return [
            self._compute_list_cost(count, 0, cache) / plain_cost if plain_cost else 1 for cache in samples
        ]

    def _compute_list_cost(self, input_tokens: int, output_tokens: int, cache: CacheUsage) -> float:
        from genai_prices import Usage

        assert self.listing
        usage = Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=cache.read_tokens,
            cache_write_tokens=cache.write_tokens,
            cache_write_1h_tokens=cache.long_write_tokens,
        )
        return float(self.listing.model.calc_price(usage, self.listing.provider).total_price)


def find_pricing(name: str, declared: Mapping[str, tuple[float, ...]]) -> ModelPrice | None:
    """Return the price of the model `name`, or None if it is neither in `declared` nor listed."""
    listing = _find_listing(name)
    return (
        ModelPrice(listing, tuple(map(float, declared.get(name, ()))))
        if listing or name in declared
        else None
    )


def find_context_window(name: str) -> int | None:
    """Return the listed context window, in tokens, of the model `name`."""
    listing = _find_listing(name)
    return listing.model.context_window if listing else None


@lru_cache(maxsize=256)
def _find_listing(name: str) -> PriceCalculation | None:
    provider, _, model_id = name.partition(":")
    if provider not in PROVIDERS:
        return None
    from genai_prices import Usage, calc_price

    try:
        return calc_price(Usage(input_tokens=1), model_id, provider_id=PROVIDERS[provider].price_list)
    except LookupError:
        return None
