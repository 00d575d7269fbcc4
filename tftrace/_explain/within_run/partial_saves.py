"""resume in one run: a save leaves out variables that the model trains."""

from collections.abc import Iterator

from tftrace._explain.finding import WARNING, Finding
from tftrace._explain.two_runs import resume, wording
from tftrace._log.comparison import Saved
from tftrace._log.events import Event
from tftrace._log.kinds import Kind


def findings(events: list[Event]) -> Iterator[Finding]:
    partial = {event.location: event for event in events if isinstance(event, Saved) and event.left_out}
    for event in partial.values():
        why = "Keras 3 saves only the variables that it has made itself."
        if event.is_checkpoint:
            why = "A checkpoint does not find all of Keras 3's layers, such as some in lists, and its assertions pass."
        message = f"{resume.what_a_save_left_out(event)} {why} After a restore they would have their first values."
        proof = "When it was written, what it holds was listed and compared with the variables of its layers."
        subject, shown = wording.few_names(event.left_out), [event.location, event.left_out_at]
        fix = resume.fix_for_save(event)
        yield wording.finding(Kind.RESUME, subject, message, fix, shown, None, proof=proof, severity=WARNING)
