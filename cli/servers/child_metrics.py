"""Adds the metrics of `tokenside up`'s children to its own."""

from collections.abc import Iterable, Mapping

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


class _Families(dict[str, Metric], Collector):
    def collect(self) -> Iterable[Metric]:
        return self.values()


def merged(own: bytes, children: Mapping[str, bytes]) -> bytes:
    """A child's series get its name as their `server` label. All are in Prometheus's text."""
    families = _Families()
    for server, text in {"": own, **children}.items():
        for family in text_string_to_metric_families(text.decode()):
            for sample in family.samples if server else ():
                sample.labels["server"] = server
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
    return generate_latest(families)
