from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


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
