"""A model that is built again part-way, as on resuming from a checkpoint, counts as the same model."""

from msgspec.structs import replace

from tftrace._log.comparison import ForwardPass, Term, Weights
from tftrace._log.events import Event, Gradient


def merge_successors(events: list[Event]) -> tuple[list[Event], dict[int, dict[int, int]]]:
    """The events with each new variable under the key of the one that it replaces.

    Also, for each gradient site of such a model, the variables' own keys by the ones that they now have.
    """
    last_use = {event.site.id: event.order for event in events if isinstance(event, Gradient)}
    passes = [event for event in events if isinstance(event, ForwardPass) and event.site in last_use]
    retired: dict[int, int] = {}
    for forward in passes:
        retired.update((info.key, max(retired.get(info.key, 0), last_use[forward.site])) for info in forward.variables)
    aliases: dict[int, int] = {}
    models: list[ForwardPass] = []
    seen: set[int] = set()
    for forward in passes:
        keys = [info.key for info in forward.variables]
        if seen.isdisjoint(keys):
            earlier = next((model for model in reversed(models) if _replaces(forward, model, retired)), None)
            if earlier is not None:
                aliases.update(zip(keys, [aliases.get(info.key, info.key) for info in earlier.variables]))
            models.append(forward)
        seen.update(keys)
    own_keys: dict[int, dict[int, int]] = {}
    for forward in passes:
        renamed = {aliases[info.key]: info.key for info in forward.variables if info.key in aliases}
        if renamed:
            own_keys.setdefault(forward.site, {}).update(renamed)
    return [_renamed(event, aliases) for event in events] if aliases else events, own_keys


def _replaces(new: ForwardPass, old: ForwardPass, retired: dict[int, int]) -> bool:
    """`retired` has the order of each variable's last gradient."""
    alike = [info.shape for info in old.variables] == [info.shape for info in new.variables]
    return alike and all(retired[info.key] < new.order for info in old.variables)


def _renamed(event: Event, aliases: dict[int, int]) -> Event:
    if isinstance(event, Weights):
        # Keys rise with time, so the newest variable of a line wins.
        return replace(event, sketches={aliases.get(key, key): event.sketches[key] for key in sorted(event.sketches)})
    if not isinstance(event, ForwardPass):
        return event
    return replace(
        event,
        variables=tuple(replace(info, key=aliases.get(info.key, info.key)) for info in event.variables),
        source_keys=tuple(None if key is None else aliases.get(key, key) for key in event.source_keys),
        penalties=_renamed_terms(event.penalties, aliases),
    )


def _renamed_terms(terms: tuple[Term, ...], aliases: dict[int, int]) -> tuple[Term, ...]:
    return tuple(replace(term, variables=tuple(aliases.get(key, key) for key in term.variables)) for term in terms)
