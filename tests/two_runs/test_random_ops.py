"""Which ops count as draws in a forward pass, and which read no data."""

import pytest

from tftrace._compat import op_traits


@pytest.mark.parametrize(
    ("op_type", "draws", "reads_no_data"),
    [
        ("RandomUniform", True, True),
        ("StatelessRandomNormalV2", True, True),
        ("StatelessRandomGetKeyCounter", False, True),
        ("Multinomial", True, False),
        ("RandomShuffle", True, False),
        ("CudnnRNNV3", False, False),
        ("Reshape", False, False),
        ("__inference_my_Random_function_7", False, False),
    ],
)
def test_traits(op_type, draws, reads_no_data):
    assert op_traits.always_draws(op_type) == draws
    assert op_traits.reads_only_shape_and_seed(op_type) == reads_no_data
