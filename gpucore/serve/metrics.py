"""/metrics, for Prometheus."""

import functools
from collections import Counter as Tally

import prometheus_client as prometheus
from prometheus_client import Counter, Gauge, Histogram
from starlette.responses import Response

from gpucore.core.device import Device
from gpucore.llm import LLM
from gpucore.serve.wire import Failure, code_of

_SECONDS = 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300


class Metrics:
    """No label takes its value from a client, so their number is bounded."""

    def __init__(self) -> None:
        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        requests = Counter("gpucore_requests", "To a model, or turned away.", ["route", "status"], registry=registry)
        tokens = Counter("gpucore_tokens", "Of requests that have ended.", ["kind"], registry=registry)
        self.requests, self.tokens = functools.cache(requests.labels), functools.cache(tokens.labels)  # slow to find
        self.seconds = Histogram(
            "gpucore_request_seconds", "Until the last byte.", ["route"], registry=registry, buckets=_SECONDS
        )
        self.queued = Gauge("gpucore_queued", "Places of the queue in use.", ["model"], registry=registry)
        self.errors: Tally[str] = Tally()  # the server's own faults, by code
        self._errors = Counter("gpucore_errors", "Requests that failed.", ["code"], registry=registry)
        self._sequences = Gauge("gpucore_sequences", "In the language model.", ["state"], registry=registry)
        self._memory = Gauge("gpucore_memory_bytes", "Device memory.", ["device", "kind"], registry=registry)
        self._up = Gauge("gpucore_device_up", "0 once the device is lost.", ["device"], registry=registry)

    def failed(self, failure: Failure) -> Failure:
        self._errors.labels(code := code_of(failure.error)).inc()
        if failure.status >= 500:
            self.errors[code] += 1
        return failure

    def response(self, devices: list[Device], llm: LLM | None) -> Response:
        for device in devices:
            self._up.labels(device.id).set(device.problem is None)
            memory = device.memory()
            for kind in ("total", "free", "used", "cached", "peak"):
                self._memory.labels(device.id, kind).set(getattr(memory, kind))
        if llm:
            activity = llm.activity
            self._sequences.labels("running").set(activity.running)
            self._sequences.labels("waiting").set(activity.waiting)
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
