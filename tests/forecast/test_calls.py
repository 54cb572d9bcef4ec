"""A fused call is priced by the branch and the variants that its sizes take."""

from collections import Counter
from dataclasses import replace

from onnx import TensorProto

from onnxweave import sizes
from onnxweave.cost.gpus import target_named
from onnxweave.cost.launch import launch_time
from onnxweave.cost.libraries import product_time
from onnxweave.cost.work import Unit, Work
from onnxweave.forecast.calls import plan_steps
from onnxweave.forecast.needs import Needs
from onnxweave.runtime.plan import Branch, Invoke, Launch, LaunchPlan, Operand, Pointer, Tensor

H100, T4 = target_named("H100"), target_named("T4")
ROWS = sizes.symbol("rows")
X, W = Tensor(TensorProto.FLOAT16, (ROWS, 512)), Tensor(TensorProto.FLOAT16, (512, 512))
WORK = Work(Unit.FP32, ROWS, 256, ROWS * 2048, 0, 1)
OURS = Launch("ours", (ROWS, 1, 1), (256, 1, 1), (), work=(WORK,))
INPUTS = Operand(Pointer("input", 0), X), Operand(Pointer("input", 1), W)
LIBRARY = Branch(1, (Invoke("MatMul", "", 17, {}, INPUTS, (Operand(Pointer("output", 0), X),)),))


def steps(rows, *branches, target=H100, body=None):
    plan = LaunchPlan((X, W), (X,), branches)
    return plan_steps("call", plan, sizes.Evaluator({ROWS: rows}), target, body)


def test_each_size_takes_its_branch():
    branches = Branch(sizes.less(ROWS, 8), ((OURS,),)), LIBRARY
    (few,), (many,) = steps(2, *branches), steps(512, *branches)
    assert (few.nodes, few.operator, many.operator) == (("call",), "Fused", "MatMul")
    assert few.time == launch_time([WORK.map_sizes(sizes.Evaluator({ROWS: 2}))], H100)
    assert many.time == product_time(1, 512, 512, 512, Unit.HALF, H100)


def test_a_branch_is_passed_over_if_none_of_a_step_s_variants_can_run():
    for unfit in ({"condition": 0}, {"capability": 80}, {"shared_bytes": 1 << 17}):
        branches = Branch(1, ((OURS,), (replace(OURS, **unfit),))), LIBRARY
        assert [step.operator for step in steps(2, *branches, target=T4)] == ["MatMul"]


def test_nothing_is_launched_for_empty_tensors():
    assert steps(0, Branch(1, ((OURS,),))) == steps(0, LIBRARY) == []


def test_a_launch_without_stored_work_is_priced_by_its_grid_and_its_function():
    def time(blocks):
        launch = replace(OURS, grid=(blocks, 1, 1), work=())
        (step,) = steps(1, Branch(1, ((launch,),)), body=lambda: Needs(1 << 27, 0, Counter()))
        return step.time

    assert time(1).microseconds > 10 * time(4096).microseconds
    assert time(4096).floor == (1 << 27) / H100.bandwidth / 1e3
