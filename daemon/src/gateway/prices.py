"""Prints prices.tsv from the data in the packages litellm and genai-prices. `make prices` runs it.

Each lacks models that the other has, and only litellm has limits on output. Where they differ, the
higher price is kept.
"""

from __future__ import annotations

import datetime
import json
import re
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from importlib.metadata import distribution
from typing import Any

from genai_prices.data import providers

# cavvy's name for each provider, and genai-prices' name. The makers of models come first.
MAKERS = {
    "openai": "openai",
    "anthropic": "anthropic",
    "gemini": "google",
    "xai": "x-ai",
    "deepseek": "deepseek",
    "mistral": "mistral",
}
SELLERS = MAKERS | {"azure": "azure", "groq": "groq", "openrouter": "openrouter"}
TODAY = datetime.date.today()


@dataclass(frozen=True)
class Row:
    """Dollars for a million tokens, and for a thousand searches."""

    input: float
    cached_input: float | None
    cache_write: float | None
    cache_write_1h: float | None
    output: float
    web_search: float | None
    long_above: int | None
    long_input_factor: float | None
    long_output_factor: float | None
    context_window: int | None
    max_output: int | None = None


def key(seller: str, name: str) -> str:
    return f"{seller}/{name.removeprefix(seller + '/')}".lower().replace(".", "-")


def factor(high: float | None, low: float) -> float:
    return high / low if high and low else 1


def from_litellm(model: dict[str, Any]) -> Row:
    def price(name: str) -> float | None:
        return model[name] * 1e6 if model.get(name) else None

    low = price("input_cost_per_token") or 0, price("output_cost_per_token") or 0
    tiers = (re.fullmatch(r"input_cost_per_token(_above_(\d+)k_tokens)", name) for name in model)
    long: tuple[Any, ...] = (None, None, None)
    if tier := next(filter(None, tiers), None):
        high = (price(f"{side}_cost_per_token{tier[1]}") for side in ["input", "output"])
        long = (int(tier[2]) * 1000, *map(factor, high, low))
    searches = model.get("search_context_cost_per_query", {}).values()
    return Row(
        low[0],
        price("cache_read_input_token_cost"),
        price("cache_creation_input_token_cost"),
        price("cache_creation_input_token_cost_above_1hr"),
        low[1],
        max(searches, default=0) * 1000 or None,
        *long,
        model.get("max_input_tokens"),
        model.get("max_output_tokens"),
    )


def from_genai(prices: Any, window: int | None) -> Row:
    def price(name: str) -> float | None:
        value = getattr(prices, name, None)
        return None if value is None else float(getattr(value, "base", value))

    low = price("input_mtok") or 0, price("output_mtok") or 0
    tiers = [getattr(side, "tiers", []) for side in [prices.input_mtok, prices.output_mtok]]
    long: tuple[Any, ...] = (None, None, None)
    if any(tiers):
        high = (max((float(tier.price) for tier in side), default=None) for side in tiers)
        long = (min(tier.start for side in tiers for tier in side), *map(factor, high, low))
    cache = map(price, ["cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok"])
    return Row(low[0], *cache, low[1], price("web_searches_kcount"), *long, window)


def dearest(rows: list[Row]) -> Row:
    return max(rows, key=lambda row: round(row.input + row.output, 6))


def current(prices: Any) -> list[Any]:
    """The prices that hold at some hour of today or of a later day."""
    if not isinstance(prices, list):
        return [prices]
    starts = [getattr(it.constraint, "start_date", datetime.date.max) for it in prices]
    latest = max((at for at, start in enumerate(starts) if start <= TODAY), default=0)
    return [it.prices for it in prices[latest:]]


def exact_names(clause: Any) -> Iterator[str]:
    if hasattr(clause, "equals"):
        yield clause.equals
    for inner in getattr(clause, "or_", []):
        yield from exact_names(inner)


def litellm_rows(models: dict[str, Any]) -> Iterator[tuple[str, Row]]:
    for name, entry in models.items():
        model = models.get(entry.get("alias_of"), entry)
        seller = model.get("litellm_provider")
        if seller in SELLERS and model.get("mode") in {"chat", "responses"}:
            yield key(seller, name), from_litellm(model)


def genai_rows() -> Iterator[tuple[str, Row]]:
    for seller, theirs in SELLERS.items():
        for model in next(it for it in providers if it.id == theirs).models:
            # OpenAI does not serve its open models, and a reseller may charge far more.
            if seller == "openai" and "gpt-oss" in model.id:
                continue
            # The others are sold through Vertex AI.
            if seller == "gemini" and not model.id.startswith("gem"):
                continue
            row = dearest([from_genai(it, model.context_window) for it in current(model.prices)])
            for name in {model.id, *exact_names(model.match)}:
                yield key(seller, name), row


def combined(own: list[Row], makers: list[Row]) -> Row:
    """One row for a model, whose gaps are filled from its maker's rows."""
    row = dearest(own)
    for other in own + makers:
        if round(other.input, 6) == round(row.input, 6):
            row = replace(row, **{k: v for k, v in vars(other).items() if vars(row)[k] is None})
    # litellm's rows come first, and leave the output out of the window.
    windows = (
        next(filter(None, (it.context_window for it in rows)), None) for rows in [own, makers]
    )
    window = min(filter(None, windows), default=None)
    output = next(filter(None, (it.max_output for it in own + makers)), None)
    # A limit as large as the window says only that there is no other.
    is_limit = output and (not window or output < window)
    return replace(row, context_window=window, max_output=output if is_limit else None)


def main(wheel_path: str) -> None:
    wheel = zipfile.ZipFile(wheel_path)
    models = json.loads(wheel.read("litellm/model_prices_and_context_window_backup.json"))
    found: dict[str, list[Row]] = {}
    for name, row in [*litellm_rows(models), *genai_rows()]:
        # A missing price looks the same as one of 0.
        if row.input and row.output and not name.endswith((":batch", ":beta")):
            found.setdefault(name, []).append(row)

    genai = distribution("genai-prices")
    licence = next(name for name in wheel.namelist() if name.endswith("/licenses/LICENSE"))
    notice = re.search(r"^Copyright.*", wheel.read(licence).decode(), re.MULTILINE)
    version = licence.split("-")[1].removesuffix(".dist")
    print(f"# Written by `make prices` on {TODAY}. The columns are those of `Row` in prices.py.")
    print(f"# From litellm {version} ({notice[0] if notice else ''})")
    print(f"# and genai-prices {genai.version}, both under this licence:\n#")
    for line in (genai.read_text("licenses/LICENSE") or "").splitlines():
        print(f"# {line}".rstrip())
    for name, rows in sorted(found.items()):
        last = name.rpartition("/")[2]
        makers = [row for maker in MAKERS for row in found.get(f"{maker}/{last}", [])]
        fields = astuple(combined(rows, makers))
        line = "\t".join([name, *("" if it is None else f"{it:.10g}" for it in fields)])
        print(line.rstrip())


if __name__ == "__main__":
    main(sys.argv[1])
