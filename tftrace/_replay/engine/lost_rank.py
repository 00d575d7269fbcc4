"""Walks back through a graph that was being traced, to the op at which a tensor's rank became unknown."""

from typing import Optional

from tftrace._compat.aliases import Operation, Tensor


def op_that_lost_rank(tensor: Tensor) -> Optional[Operation]:
    """None where the tensor came into the graph without a rank."""
    op = tensor.op
    while unknown := [given for given in op.inputs if given.shape.rank is None]:
        op = unknown[0].op
    return op if op.inputs else None
