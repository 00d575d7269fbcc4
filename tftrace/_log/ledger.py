"""Counts the bytes of all that a recording keeps, on the host or on a device, against `memory_mb`."""


class Account:
    """The bytes of one use. Where it has a pool, it also takes them from that."""

    def __init__(self, limit: int, pool: "Account | None" = None) -> None:
        self.limit, self._pool = limit, pool
        self.used = 0

    @property
    def room(self) -> int:
        own = self.limit - self.used
        return own if self._pool is None else min(own, self._pool.room)

    def take(self, size: int) -> bool:
        """Takes this many bytes if there is room, and returns whether there was."""
        fits = size <= max(self.room, 0)
        if fits:
            self.add(size)
        return fits

    def add(self, size: int) -> None:
        """Takes this many bytes whether or not they fit, for an owner that makes room afterwards."""
        self.used += size
        if self._pool is not None:
            self._pool.add(size)

    def give_back(self, size: int) -> None:
        self.add(-size)


class Ledger:
    """Has an account for each thing that a recording keeps. All of them together stay within the budget."""

    def __init__(self, memory_bytes: int) -> None:
        # These owners thin what they hold, and always have their share.
        self.steps = Account(memory_bytes // 32)
        self.sections = Account(memory_bytes // 64)
        self.traces = Account(memory_bytes // 64)
        self.samples = Account(memory_bytes // 32)
        self.inference = Account(memory_bytes // 32)
        self.arrays = Account(memory_bytes // 8)
        self.unread_calls = Account(memory_bytes // 32)
        self.unwritten_arrays = Account(memory_bytes // 32)
        # A twin counts these bytes itself, while it runs.
        self.loop_rounds = Account(memory_bytes // 8)
        pool = Account(memory_bytes - sum(account.limit for account in vars(self).values()))
        # These share the rest, each up to a limit of its own.
        self.witnesses = Account(memory_bytes * 3 // 8, pool)
        self.run_up = Account(memory_bytes // 4, pool)
        self.gradients = Account(memory_bytes // 4, pool)
        self.eager_steps = Account(memory_bytes // 2, pool)
        self.python_arrays = Account(memory_bytes // 8, pool)
        self.whole_steps = Account(memory_bytes // 4, pool)
        self.earlier_models = Account(memory_bytes // 8, pool)
