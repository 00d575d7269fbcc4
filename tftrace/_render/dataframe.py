"""Turns events into a pandas DataFrame."""

from collections.abc import Iterator
from typing import Any, Optional

import msgspec

from tftrace._log.disk.codec import EVENT_TYPES
from tftrace._log.events import Event, Gradient, Location, Update, Value

_COMMON = ("event", *Event.__struct_fields__)


def to_dataframe(events: list[Event], event_name: Optional[str]) -> Any:
    names = [event_type.__name__ for event_type in EVENT_TYPES]
    if event_name is not None and event_name not in names:
        raise ValueError(f"there is no event type {event_name!r}; choose from {', '.join(names)}")
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_dataframe() needs pandas: pip install pandas") from error
    if event_name is None:
        rows = list(map(_row, events))
    else:
        rows = [row for event in events if type(event).__name__ == event_name for row in _rows_of_one_type(event)]
    return pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=list(_COMMON))


def _rows_of_one_type(event: Event) -> Iterator[dict[str, Any]]:
    row = _row(event)
    if not isinstance(event, Gradient):
        yield row
        return
    norms = row.pop("norms")
    for source in event.site.sources:
        yield {**row, "variable": source.name, "norm": norms.get(source.name), "missing": source.missing}


def _row(event: Event) -> dict[str, Any]:
    fields = msgspec.structs.asdict(event)
    if isinstance(event, Gradient):
        del fields["packed_norms"]
        fields.update(site=event.site.id, location=event.site.location, norms=event.norms)
    elif isinstance(event, Update):
        fields.update(optimizer=event.optimizer.class_name, optimizer_id=event.optimizer.id)
    elif isinstance(event, Value):
        fields.update(msgspec.structs.asdict(fields.pop("summary")))
    # The common columns come first.
    row = {**dict.fromkeys(_COMMON), "event": type(event).__name__, **fields}
    return {name: str(value) if isinstance(value, Location) else value for name, value in row.items()}
