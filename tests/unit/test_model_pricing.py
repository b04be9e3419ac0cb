"""Model prices, and the lookup of dated model ids."""

from typing import get_args

import anthropic
import pytest

from errands.config.file import Config

MODELS = Config().models
SONNET = MODELS["claude-sonnet-5-6"]
USAGE = {
    "input_tokens": 1_000_000,
    "output_tokens": 100_000,
    "cache_read_input_tokens": 2_000_000,
    "cache_creation_input_tokens": 600_000,
    "cache_creation": {"ephemeral_5m_input_tokens": 400_000, "ephemeral_1h_input_tokens": 200_000},
}
SONNET_COST = 2 + 1 + 0.2 + 1 + 0.8


def make_usage(input_tokens, output_tokens=0, **fields):
    return {"input_tokens": input_tokens, "output_tokens": output_tokens, **fields}


def test_every_model_of_the_sdk_has_a_price():
    model_ids = get_args(get_args(anthropic.types.Model)[0])
    assert model_ids and [model_id for model_id in model_ids if model_id not in MODELS] == []


@pytest.mark.parametrize(
    ("fields", "multiplier"),
    [
        ({"inference_geo": "global", "speed": "standard"}, 1),
        ({"inference_geo": "us"}, 1.1),
        ({"speed": "fast"}, 2),
        ({"inference_geo": "us", "speed": "fast"}, 2.2),
        ({"inference_geo": "us", "iterations": [USAGE | {"type": "message"}]}, 1.1),
    ],
)
def test_multipliers_apply_to_tokens_but_not_to_searches(fields, multiplier):
    usage = USAGE | fields | {"server_tool_use": {"web_search_requests": 3}}
    assert SONNET.price_usage(usage)["cost_usd"] == pytest.approx(SONNET_COST * multiplier + 0.03)


def test_null_fields_count_as_zero():
    usage = dict.fromkeys(anthropic.types.beta.BetaUsage.model_fields)
    assert set(SONNET.price_usage(usage).values()) == {0}
    iteration = dict.fromkeys(anthropic.types.beta.BetaMessageIterationUsage.model_fields)
    usage["iterations"] = [iteration | {"type": "message", "input_tokens": 1_000_000}]
    assert SONNET.price_usage(usage, MODELS)["cost_usd"] == 2


@pytest.mark.parametrize("message_iterations", [[], [USAGE | {"type": "message"}]])
def test_compaction_is_added_to_the_top_level_usage(message_iterations):
    iterations = [make_usage(500_000, 100_000, type="compaction"), *message_iterations]
    assert SONNET.price_usage(USAGE | {"iterations": iterations}) == {
        "input_tokens": 1_500_000,
        "output_tokens": 200_000,
        "cache_read_tokens": 2_000_000,
        "cache_write_tokens": 600_000,
        "cost_usd": SONNET_COST + 2,
    }


@pytest.mark.parametrize(("model_id", "price"), [("claude-opus-5", 5), ("claude-opus-5-20260724", 5), ("unknown", 2)])
def test_fallback_iteration_is_priced_by_its_own_model(model_id, price):
    iterations = [make_usage(1_000_000, type="message"), make_usage(1_000_000, type="fallback_message", model=model_id)]
    assert SONNET.price_usage(make_usage(1_000_000, iterations=iterations), MODELS)["cost_usd"] == 2 + price


def test_long_prompt_threshold_applies_to_each_iteration():
    iterations = [make_usage(60_000, type="message"), make_usage(200_000, type="message")]
    usage = make_usage(260_000, iterations=iterations)
    assert MODELS["claude-haiku-5-5"].price_usage(usage)["cost_usd"] == pytest.approx(0.006 + 0.1)


def test_dated_id_inherits_the_overrides_of_its_base_id():
    tables = {"claude-haiku-4-5": {"usd_per_mtok": {"input": 7}}, "claude-haiku-4-5-20260101": {"max_output": 10}}
    models = Config(agents={"a": {"model": "claude-haiku-4-5-20251001"}}, models=tables).models
    inherited, overridden = models.get("claude-haiku-4-5-20251001"), models["claude-haiku-4-5-20260101"]
    assert (inherited.usd_per_mtok.input, inherited.max_output, inherited.thinking) == (7, 64_000, False)
    assert (overridden.usd_per_mtok.input, overridden.max_output, overridden.thinking) == (7, 10, False)


@pytest.mark.parametrize("suffix", ["-9", "-9-20270101", "-2027", "-20270101-fast", "-99999999"])
def test_prefix_of_a_model_id_does_not_match(suffix):
    assert f"claude-sonnet-5{suffix}" not in MODELS
    assert MODELS.get(f"claude-sonnet-5{suffix}") is None
