"""Tells whether a call only shows its arguments, from the object that is called and not from its name."""

import builtins
import logging
import warnings
from types import FunctionType, MethodType

from tftrace._state.frameworks import LOGGING_MODULES
from tftrace._state.paths import Hop, Path
from tftrace._state.resolver import Reached, Resolver
from tftrace._state.slots import is_a

_LOGGERS = (logging.Logger, logging.LoggerAdapter)
_LOG_METHODS = ("debug", "info", "warning", "warn", "error", "exception", "critical", "log", "vlog")
_LOGGER_GETTERS = ("getLogger", "get_logger", "get_absl_logger")


def is_printer(resolver: Resolver, callee: Path) -> bool:
    """Python's `print`, `warnings.warn` or a logger. Not `tf.print`, which runs on every call."""
    ends = list(resolver.follow(callee))
    return bool(ends) and all(_prints(end, callee) for end in ends)


def _prints(end: Reached, callee: Path) -> bool:
    value = end.value
    if end.rest is None:
        if type(value) is MethodType:
            return is_a(value.__self__, _LOGGERS) and _is_from_logging(value.__func__, _LOG_METHODS)
        warns = value is warnings.warn or value is getattr(warnings.warn, "__wrapped__", warnings.warn)
        return value is builtins.print or warns or _is_from_logging(value, _LOG_METHODS)
    if callee.hops[-1][1] not in _LOG_METHODS:
        return False
    if end.rest[0] is Hop.RESULT:
        # As in `logging.getLogger().info(...)`.
        return _is_from_logging(value, _LOGGER_GETTERS)
    return is_a(value, _LOGGERS)


def _is_from_logging(function: object, names: tuple[str, ...]) -> bool:
    return type(function) is FunctionType and function.__module__ in LOGGING_MODULES and function.__name__ in names
