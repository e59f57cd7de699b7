"""What Prometheus reads."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from longreach.engine import Statistics

_SECONDS = [step * 10.0**power for power in range(-4, 3) for step in (1, 2, 5)]
# The metric's name, then the engine's statistic and what it means.
_GAUGES = {
    "queue_depth": ("waiting", "Sequences that wait for a slot or for pages."),
    "slots": ("slots", "Sequences that can run at once."),
    "slots_used": ("slots_used", "Slots that running sequences hold."),
    "pages": ("pages", "Pages of keys and values."),
    "pages_used": ("pages_used", "Pages that running sequences hold."),
    "pages_cached": ("pages_cached", "Pages that only saved prefixes hold; freed on demand."),
    "prefix_snapshots": ("snapshots", "Saved prefixes."),
}
_COUNTERS = {
    "prefix_hits": ("prefix_hits", "Sequences that began from a saved prefix."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that needed no prefill."),
    "prefilled_tokens": ("prefilled_tokens", "Prompt tokens that were prefilled."),
    "generated_tokens": ("generated_tokens", "Tokens generated."),
}


class Metrics:
    def __init__(self, statistics: Callable[[], Statistics]) -> None:
        self._statistics = statistics
        self.registry = registry = CollectorRegistry()
        self.responses = Counter(
            "longreach_responses",
            "Generation requests by HTTP status; 499 if the client left.",
            ["status"],
            registry=registry,
        )
        self.first_token, self.between_tokens = (
            Histogram(f"longreach_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)
            for name, meaning in (
                ("time_to_first_token", "From a request's arrival to a choice's first token."),
                ("time_between_tokens", "Between a choice's tokens, averaged over each block."),
            )
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        statistics = self._statistics()
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, meaning) in table.items():
                yield family(f"longreach_{name}", meaning, getattr(statistics, field))
