"""pruned-op, graph-rewrite, xla and unexplained: the trace is right, and running it is not. Also rounding."""

import re
from collections.abc import Iterator

from tftrace._explain.finding import NOTE, Finding
from tftrace._explain.run import Run
from tftrace._explain.wording import finding_from, listed
from tftrace._log.evidence import Evidence, Replayed


def findings(run: Run) -> Iterator[Finding]:
    yield from map(_finding, run.evidence_of("pruned-op", "graph-rewrite", "xla", "unexplained"))
    rounded = [event for event in run.of(Replayed) if event.outcome == "rounding" and not run.is_explained(event.trace)]
    if rounded:
        names = listed(dict.fromkeys(event.function for event in rounded))
        trace = run.traces.get(rounded[0].trace)
        yield Finding(
            "rounding",
            NOTE,
            rounded[0].function,
            f"Graph and eager differ in their last bits in {names} (for one, by {rounded[0].detail}). That is within "
            "the measured rounding of the same ops, but over many steps it lets two runs drift apart.",
            "Nothing. Compare such runs with a tolerance, and over few steps.",
            (trace.definition if trace.user_defined else trace.call_site) if trace else None,
        )


def _finding(evidence: Evidence) -> Finding:
    facts, kind, variant = evidence.facts, evidence.kind, evidence.variant
    if kind == "pruned-op" and variant == "python":
        message = "This {subject} calls Python for its effect, but it is marked stateless and nothing uses its result, "
        message += "so the graph of {function} never runs it. Eagerly it runs on every call."
        fix = "Leave out stateful=False, or use the result."
    elif variant == "tensor-array":
        message = "Eagerly {subject} changes the array in place. In a graph it returns a new array, and {line} throws "
        message += "that away, so the graph of {function} leaves the write out."
        fix = "Keep the result: array = array.write(index, value)."
    elif kind == "pruned-op":
        message = "Eagerly {subject} raises in {line}. Nothing that {function} returns or assigns "
        message += "needs its result, so the graph leaves the op out and never sees the bad input."
        fix = "Check the input with an assertion from tf.debugging, which always runs, or compute only what is used."
    elif variant == "skips-error":
        message = "Eagerly {subject} raises in {line}, on call {call} of {function}. "
        if evidence.subject == "Assert":
            message += "XLA compiles an assert to nothing, so the compiled call accepts the input."
            fix = "Check the input outside the compiled function, or return a flag and test it."
        else:
            message += "XLA's version of the op makes no such check, and goes on with some value."
            fix = "Make the input valid before this op, or check it outside the compiled function."
    elif variant == "raises":
        message = "{function} runs eagerly, but its graph fails at {subject}"
        message += " under XLA, and runs without it." if kind == "xla" else "."
        fix = "Move this op out of the compiled function, or set jit_compile=False."
    elif variant == "value":
        message, fix = _changed_value(evidence)
    else:
        message = "Graph and eager differ in {function} for no reason that tftrace knows. "
        message += "The first op that differs is {eager_op}." if "eager_op" in facts else "It shows in {subject}."
        fix = "Look at the values on this line with tftrace.watch, in each mode."
    return finding_from(evidence, message, fix)


def _changed_value(evidence: Evidence) -> tuple[str, str]:
    facts = evidence.facts
    ops = "{ops} ({line})" if "ops" in facts else "an op that could not be singled out"
    special = " Its input holds {inputs}, which the two treat differently." if "inputs" in facts else ""
    keep_out = "Keep {inputs} out of this op's input" if "inputs" in facts else "Write this expression another way"
    if evidence.kind == "xla":
        message = f"On call {{call}} of {{function}}, XLA computes {ops} differently from TensorFlow's own kernels, "
        message += f"beyond rounding.{special} Without jit_compile the graph "
        if "also_without" in facts:
            return f"{message}differs from eager too.", f"{keep_out}."
        return f"{message}agrees with eager.", f"{keep_out}, or set jit_compile=False."
    name = facts.get("grappler_pass")
    if name is None:
        message = (
            f"On call {{call}} of {{function}}, the graph computes {ops} differently from eager, beyond rounding, "
        )
        message += f"also with Grappler off, which leaves the runtime's own rewrites, such as oneDNN's.{special}"
        return message, f"{keep_out}, or try TF_ENABLE_ONEDNN_OPTS=0."
    passes = re.findall(r"\w+", name)
    whole = passes == ["disable_meta_optimizer"]
    which = "Grappler" if whole else f"Grappler's {listed(passes)} pass"
    options = ", ".join(f'"{one}": {whole}' for one in passes)
    message = f"{which} rewrites {ops} in {{function}}, and on call {{call}} that changes the result beyond rounding."
    message += f"{special} With it off, the graph agrees with eager."
    return message, f"{keep_out}, or call tf.config.optimizer.set_experimental_options({{{{{options}}}}})."
