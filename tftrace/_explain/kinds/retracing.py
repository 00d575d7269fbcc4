"""retracing: traces that a better signature would have spared."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tftrace._explain.finding import NOTE, WARNING, Finding
from tftrace._explain.proof import Fix
from tftrace._explain.run import Run
from tftrace._explain.wording import count, listed, others
from tftrace._log.events import SignatureChange, Trace
from tftrace._log.kinds import Kind

_FEW, _MANY = 4, 12
_HOW = {
    "shape": (
        "has a new shape",
        Fix(
            "Give the function an input_signature with None for the sizes that vary, set reduce_retracing=True, or pad."
        ),
    ),
    "dtype": ("has a new dtype", Fix("Cast {argument} to one dtype before the call.")),
    "value": (
        "is a Python value, and each new one needs its own graph",
        Fix("Pass {argument} as a tensor: tf.constant(...)."),
    ),
    "object": (
        "is a Python object that equals no earlier one",
        Fix("Pass the tensors themselves, or hold them in a namedtuple, a dict or a tf.experimental.ExtensionType."),
    ),
    "structure": ("is a container whose length or keys change", Fix("Stack {argument} into one tensor.")),
    "type": ("changes its type", Fix("Convert {argument} to a tensor before the call.")),
}


def findings(run: Run) -> Iterator[Finding]:
    by_function: defaultdict[int, list[Trace]] = defaultdict(list)
    by_content: defaultdict[object, list[Trace]] = defaultdict(list)
    for trace in run.traces.values():
        if run.calls[trace.id] and trace.observed and trace.in_users_reach and not trace.for_dataset:
            by_function[trace.function_id].append(trace)
    for traces in by_function.values():
        if len(traces) >= _FEW:
            yield from _new_signatures(run, traces)
        elif traces[0].user_defined:
            by_content[traces[0].definition, traces[0].variables, tuple(traces[0].inputs.items())].append(traces[0])
    for traces in by_content.values():
        # A function made for each model or each setting, and then called often, is worth its trace.
        if len(traces) >= _FEW and _calls(run, traces) < 3 * len(traces):
            yield _new_functions(run, traces)


def _calls(run: Run, traces: list[Trace]) -> int:
    return sum(run.calls[trace.id] for trace in traces)


def _cost(traces: list[Trace]) -> str:
    return f"The {count(len(traces) - 1, 'extra trace')} took {sum(trace.seconds for trace in traces[1:]):.2g} s."


def _new_signatures(run: Run, traces: list[Trace]) -> Iterator[Finding]:
    def key(change: SignatureChange) -> tuple[str, str]:
        return change.argument.split("[")[0] if change.how == "structure" else change.argument, change.how

    causes = Counter(cause for trace in traces for cause in dict.fromkeys(map(key, trace.changes)))
    if not causes:
        return
    (argument, how), _ = causes.most_common(1)[0]
    changes = [change for trace in traces for change in trace.changes if key(change) == (argument, how)]
    calls, last = _calls(run, traces), traces[-1]
    one_for_each_model = how == "object" and len({trace.variables for trace in traces}) == len(traces)
    numbers = changes[-1].is_number
    wasteful = calls < 2 * len(traces) or len(traces) >= _MANY or (numbers and len(traces) > _FEW)
    what, fix = _HOW.get(how, _HOW["type"])
    values = dict.fromkeys([changes[0].before, *(change.after for change in changes)])
    seen = "" if how == "structure" else f": {listed(values, 3)}"
    message = (
        f"{last.function} was traced {len(traces)} times in {count(calls, 'call')}, because {argument} {what}{seen}."
    )
    yield Finding(
        Kind.RETRACING.value,
        WARNING if wasteful and not one_for_each_model else NOTE,
        argument,
        f"{message} {_cost(traces)}",
        fix.format(argument=argument),
        last.call_site or last.definition,
        others(last.call_site, last.definition if last.user_defined else None),
        step=traces[1].step,
    )


def _new_functions(run: Run, traces: list[Trace]) -> Finding:
    last = traces[-1]
    message = (
        f"A new tf.function was made from {last.function} {len(traces)} times, for "
        f"{count(_calls(run, traces), 'call')} with the same signature, and each was traced anew. {_cost(traces)}"
    )
    fix = Fix("Make the tf.function once, outside the loop, and pass what varies as tensors.")
    related = others(last.call_site, last.definition)
    return Finding(
        Kind.RETRACING.value, WARNING, last.function, message, fix, last.call_site, related, step=traces[1].step
    )
