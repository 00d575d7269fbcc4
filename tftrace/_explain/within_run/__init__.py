"""Warnings that come of comparing two parts of one run with each other."""

import numpy as np

from tftrace._explain.finding import Finding
from tftrace._explain.within_run import hand_check, moving_statistics, partial_saves
from tftrace._log.events import Event

__all__ = ["warnings_of"]


def warnings_of(events: list[Event]) -> list[Finding]:
    with np.errstate(all="ignore"):
        return [*hand_check.findings(events), *moving_statistics.findings(events), *partial_saves.findings(events)]
