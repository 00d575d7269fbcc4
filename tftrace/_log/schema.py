"""Every event type that a log can hold."""

from tftrace._log import comparison, events, evidence, inference
from tftrace._log.events import Event

EVENT_TYPES: tuple[type[Event], ...] = tuple(
    member
    for module in (events, evidence, comparison, inference)
    for member in vars(module).values()
    if isinstance(member, type) and issubclass(member, Event) and member.__module__ == module.__name__
    if member is not Event
)
