"""The memory that one explanation may fill."""

from tftrace._log.ledger import Account


class Room:
    """About four outcomes are alive at once, or two with their logs of ops. Each gets a share of `memory_mb`."""

    def __init__(self, memory_bytes: int) -> None:
        self.for_results = memory_bytes // 5
        self.for_log = memory_bytes // 3
        # The largest array that is copied so that a write to it can be undone.
        self.for_undoing = memory_bytes // 4
        # For the copies by which a run's writes to Python arrays are noticed.
        self.python_arrays = Account(memory_bytes // 8)
        # The largest constant that stays one in a compiled copy.
        self.for_a_constant = memory_bytes // 32
        self.for_constants_of_a_new_trace = memory_bytes // 5
        # Set when some values were left out, until that has been reported.
        self.was_short = False
