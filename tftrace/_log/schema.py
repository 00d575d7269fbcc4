"""Every event type that a log can hold."""

from tftrace._log import chance, comparison, events, evidence, inference, resuming
from tftrace._log.events import Event

EVENT_TYPES: tuple[type[Event], ...] = tuple(
    member
    for module in (events, evidence, comparison, inference, chance, resuming)
    for member in vars(module).values()
    if isinstance(member, type) and issubclass(member, Event) and member.__module__ == module.__name__
    if member is not Event
)
