"""The library's tables and limits."""

from collections import defaultdict

from onnxweave import layout, options
from onnxweave.analysis.constants import LARGEST_FOLDED
from onnxweave.cli import goptx
from onnxweave.cost.gpus import GPUS
from onnxweave.kernels import dtypes
from onnxweave.kernels.operators import OPERATORS, PRODUCTS, channels_last
from onnxweave.model import functions, limits, sample_file
from onnxweave.model import value_limits as values
from onnxweave.ptx import parser, source
from onnxweave.runtime.format import MAX_FUNCTIONS
from onnxweave.runtime.operators import CUDNN, KERNELS
from tests.docs.markdown import table

_CLASSES = {"floats": dtypes.FLOATS, "integers": dtypes.INTEGERS}


def gpus():
    titles = "Name", "Architecture", "SMs:", "GB/s:", "L2, MiB:", "fp32:", "TF32:", "fp16:"
    rows = []
    for gpu in GPUS:
        numbers = gpu.multiprocessors, gpu.bandwidth, gpu.l2_mib, *gpu.teraflops[:3]
        rows.append((gpu.name, gpu.arch, *(f"{number:,g}" for number in numbers)))
    return table(titles, rows)


def operators():
    names = defaultdict(list)
    for name, operator in sorted({**OPERATORS, **PRODUCTS}.items()):
        if not name.startswith(channels_last.DOMAIN):  # No model has these.
            kind = operator.kind
            names[kind.value, kind.name.lower(), _types(operator.input_types(name))].append(name)
    rows = [(kind, types, ", ".join(row)) for (_, kind, types), row in sorted(names.items())]
    return table(["Kind", "First input", "Operators"], rows)


def invocable():
    names = defaultdict(list)
    for domain, name in KERNELS:
        names[domain].append(name)
    del names[CUDNN]
    return "\n".join(f"- `{key or 'ai.onnx'}`: {', '.join(row)}." for key, row in names.items())


def model_limits():
    constant, constants = map(_or_times, values._FREE_CONSTANTS, values._CONSTANT_FACTORS)
    tensor, tensors = map(
        _or_times, (values._FREE_TENSOR, values._FREE_TENSORS), values._RUN_FACTORS
    )
    rows = {
        "Graphs that a folder gives by default": layout._MOST_GRAPHS,
        "Typical sizes of a dimension": options.MOST_CASES,
        "Nodes, once each call of a function is written out": f"{limits.MOST_NODES:,}",
        "Constants that those copies add": f"{limits._MOST_COPIED_BYTES >> 30} GiB",
        "Depth of such calls": f"{functions._MOST_DEPTH}, as in ORT",
        "All sparse tensors, once dense": (
            f"{_or_times(limits._FREE_DENSE, limits._DENSE_FOR_EACH_STORED)} their stored values"
        ),
        "A constant that the model computes, as by an Expand": f"{constant} the weights",
        "All such constants": (
            f"{constants} the weights. One of up to {LARGEST_FOLDED:,} elements counts"
            f" {values._FOLDED_TIMES} times."
        ),
        "An input": _power(limits.MOST_INPUT_ELEMENTS),
        "Any other tensor": f"{tensor} the inputs and weights",
        "All tensors that are larger than the inputs and weights": f"{tensors} those",
        "Memory": (
            "The machine, its container and `ulimit` must allow for the inputs {} times, the"
            " outputs {} times, the largest tensor, and {} bytes for each element of the largest"
            " input. A job often takes twice that."
        ).format(*values._FIRST_COPIES, values._GENERATING_BYTES),
        "The arrays of `--inputs`": f"1/{sample_file._COPIES} of the available memory",
        "Different fused functions in the result": f"{MAX_FUNCTIONS:,}",
    }
    return table(["What", "Limit"], rows.items())


def ptx_limits():
    rows = {
        "The size of a file": f"{source.MAX_BYTES >> 20} MiB",
        "The depth of its brackets": parser.MAX_NESTING,
        "Global, constant or shared variables in a range such as `s<300>`": (
            parser.MAX_VARIABLE_RANGE
        ),
        "Pairs that `GoPTX_merge` fuses": f"{goptx.MAX_PAIRS:,}",
    }
    return table(["What", "Limit:"], rows.items())


def _types(types):
    if types == dtypes.ALL:
        return "all"
    whole = {name: members for name, members in _CLASSES.items() if members <= types}
    return ", ".join([*whole, *sorted(t.name.lower() for t in types.difference(*whole.values()))])


def _power(number):
    return f"2^{number.bit_length() - 1}" if number.bit_count() == 1 else f"{number:,}"


def _or_times(free, factor):
    return f"{_power(free)}, or {factor:,} times"
