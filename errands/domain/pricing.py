"""What each model costs and accepts."""

import re
import tomllib
from collections import UserDict
from collections.abc import Mapping
from importlib import resources
from typing import Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, PositiveInt

from errands.domain.validation import StrictModel

KNOWN_MODELS: dict[str, dict[str, Any]] = tomllib.loads(resources.files("errands").joinpath("models.toml").read_text())
Effort = Literal["low", "medium", "high", "xhigh", "max"]

_US_INFERENCE_MULTIPLIER = 1.1
_FAST_MODE_MULTIPLIER = 2
_TOKEN_FIELDS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "cache_read_input_tokens",
    "cache_write_tokens": "cache_creation_input_tokens",
}


class Prices(StrictModel):
    """Dollars per million tokens. Cache prices default to the input price."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_write_5m: NonNegativeFloat | None = None
    cache_write_1h: NonNegativeFloat | None = None
    cache_read: NonNegativeFloat | None = None

    def get_price(self, kind: str) -> float:
        price: float | None = getattr(self, kind)
        return self.input if price is None else price


class LongPrompt(StrictModel):
    """Prices for the whole of a request whose prompt is longer than this."""

    above_tokens: PositiveInt
    usd_per_mtok: Prices


class ModelSpec(StrictModel):
    usd_per_mtok: Prices
    long_prompt: LongPrompt | None = None
    usd_per_web_search: NonNegativeFloat = 0.01
    max_output: PositiveInt = 64_000
    thinking: bool = True
    """Whether it supports adaptive thinking."""
    effort_levels: list[Effort] = Field(default_factory=lambda: list(get_args(Effort)))
    """The values of `effort` that it accepts."""

    def supports_effort(self, level: str) -> bool:
        return level in self.effort_levels

    def price_usage(self, reported: dict[str, Any], models: Mapping[str, ModelSpec] | None = None) -> dict[str, Any]:
        """The `usage` of the Messages API as the fields of `Usage`, with its cost.

        An entry of `usage.iterations` that names one of `models` is priced by that model, and any other by this one.
        """
        iterations = reported.get("iterations") or []
        # The top-level counts repeat the message iterations, and exclude compaction and advisor iterations.
        if not any(iteration.get("type") in ("message", "fallback_message") for iteration in iterations):
            iterations = [reported, *iterations]
        token_cost = sum(
            (models or {}).get(iteration.get("model") or "", self)._price_tokens(iteration) for iteration in iterations
        )
        if reported.get("inference_geo") == "us":
            token_cost *= _US_INFERENCE_MULTIPLIER
        if reported.get("speed") == "fast":
            token_cost *= _FAST_MODE_MULTIPLIER
        search_count = (reported.get("server_tool_use") or {}).get("web_search_requests") or 0
        return {
            **{field: sum(usage.get(key) or 0 for usage in iterations) for field, key in _TOKEN_FIELDS.items()},
            "cost_usd": round(token_cost + search_count * self.usd_per_web_search, 10),
        }

    def _price_tokens(self, usage: dict[str, Any]) -> float:
        uncached, output, read, written = (usage.get(key) or 0 for key in _TOKEN_FIELDS.values())
        written_1h = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
        prices = self.usd_per_mtok
        if self.long_prompt and uncached + read + written > self.long_prompt.above_tokens:
            prices = self.long_prompt.usd_per_mtok
        microdollars: float = (
            uncached * prices.input
            + output * prices.output
            + read * prices.get_price("cache_read")
            + max(written - written_1h, 0) * prices.get_price("cache_write_5m")
            + written_1h * prices.get_price("cache_write_1h")
        )
        return microdollars / 1e6


class ModelCatalog(UserDict[str, ModelSpec]):
    """Models by id. A dated id that has no entry of its own resolves to its base id."""

    def __getitem__(self, model_id: str) -> ModelSpec:
        return self.data.get(model_id) or self.data[strip_date_suffix(model_id)]

    def __contains__(self, model_id: object) -> bool:
        return model_id in self.data or strip_date_suffix(str(model_id)) in self.data


def strip_date_suffix(model_id: str) -> str:
    return re.sub(r"-20[0-9]{2}[01][0-9][0-3][0-9]\z", "", model_id)
