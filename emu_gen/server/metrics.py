"""The Prometheus metrics that `/metrics` serves."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from emu_gen.pipeline import Pipeline

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280)


class ServerMetrics(Collector):
    def __init__(self, pipeline: Pipeline, load: Callable[[], Mapping[str, int]]) -> None:
        self._pipeline, self._load = pipeline, load
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"emu_gen_{name}", text, labels, registry=registry)

        self.requests = counter("requests", "API requests that were answered", "route", "status")
        self.answers = counter("answers", "Answers that left the server", "outcome")
        self.pictures = counter("pictures", "Finished pictures")
        self.tokens = counter("tokens", "Tokens in finished answers")
        self.preview_seconds = counter("preview_seconds", "Time spent decoding unfinished pictures")
        self.upload_bytes = Gauge(
            "emu_gen_upload_bytes", "Bytes of request bodies in memory", registry=registry
        )
        self.request_seconds = Histogram(
            "emu_gen_request_seconds",
            "Time from an API request's arrival to the end of its reply",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        for outcome in ("done", "failed", "cancelled"):
            self.answers.labels(outcome)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """Runs on the HTTP thread. It only reads numbers, so it needs no lock."""
        for state, count in self._load().items():
            yield GaugeMetricFamily(f"emu_gen_{state}", f"Answers that are {state}", count)
        yield CounterMetricFamily("emu_gen_passes", "Sampling passes", self._pipeline.passes)
        seconds = CounterMetricFamily("emu_gen_engine_seconds", "Time by phase", labels=["phase"])
        for phase, value in self._pipeline.seconds.items():
            seconds.add_metric([phase], value)
        yield seconds
