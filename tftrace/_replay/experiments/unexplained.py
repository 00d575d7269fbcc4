"""unexplained: reports a difference that every other experiment has left open. It is never confirmed."""

from tftrace._log import causes
from tftrace._log.evidence import Rule
from tftrace._replay.experiments.compiler_mismatch import CompilerMismatch
from tftrace._replay.experiments.python_mismatch import PythonMismatch


def in_python(mismatch: PythonMismatch) -> bool:
    location = mismatch.op_location
    where = location.source if location else mismatch.mismatches[0].name
    mismatch.report(
        causes.UnexplainedPython(where, mismatch.eager_op.type if mismatch.eager_op else None), Rule(), location
    )
    return True


def in_compiler(mismatch: CompilerMismatch) -> bool:
    if mismatch.is_error:
        op, location = mismatch.raising_op()
        mismatch.report(causes.GraphRaises(op), Rule(), location)
    else:
        cause = causes.UnexplainedCompiled(call=mismatch.call.witness.call)
        mismatch.report(cause, Rule(), mismatch.changed_ops(xla=False).location)
    return True
