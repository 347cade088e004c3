"""Reads /metrics as Prometheus would."""

from prometheus_client.parser import text_string_to_metric_families

from tests.endpoints.support import http_client


def samples(text):
    """By name, less `tortie_`. One with labels is found under (name, *values)."""
    found = {}
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            short = name.removeprefix("tortie_")
            found[(short, *labels.values()) if labels else short] = value
    return found


def scrape(server):
    with http_client(server, server.key) as http:
        return samples(http.get("/metrics").raise_for_status().text)
