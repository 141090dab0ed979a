from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout


def _values(folder, tag):
    for path in sorted(Path(folder).rglob("events.out.tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            yield from ((event.step, value) for value in event.summary.value if value.tag == tag)


def scalars(folder, tag):
    return [(step, value.simple_value) for step, value in _values(folder, tag)]


def texts(folder):
    return [
        value.tensor.string_val[0].decode() for _, value in _values(folder, "nanguard/incidents/text_summary")
    ]


def layouts(folder):
    """For each layout of the "Custom Scalars" tab: the pattern of each chart's tags, by its title."""
    stored = (value.tensor.string_val[0] for _, value in _values(folder, "custom_scalars__config__"))
    return [
        {chart.title: chart.multiline.tag[0] for category in layout.category for chart in category.chart}
        for layout in map(Layout.FromString, stored)
    ]
