import numpy as np
import pytest

from onnxweave.forecast.optimiser import estimate_launches
from onnxweave.model.workspace import temporary_workspace
from tests.helpers import parse


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_gelu_counts_as_the_one_launch_that_ort_makes_of_it(name, dtype):
    constants = {"root": 2**0.5, "one": 1, "half": 0.5}
    model = parse(
        f"""g ({name}[4, 8] x) => ({name}[4, 8] y) {{
            d = Div(x, root)
            e = Erf(d)
            a = Add(e, one)
            m = Mul(x, a)
            y = Mul(m, half)
        }}""",
        **{key: np.array(value, dtype) for key, value in constants.items()},
    )
    with temporary_workspace() as workspace:
        assert estimate_launches(model, workspace) == 1
