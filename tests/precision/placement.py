"""Prints each operator that we convert, and that only in fp32 runs on ORT's CUDA provider.

It must start on the launch counter's stand-ins.
"""

import onnxruntime as ort
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from onnxweave.precision.operators import CONVERTIBLE, has_half_kernel

ATTRIBUTES = {
    **dict.fromkeys(["blocksize", "size", "num_heads", "kv_num_heads", "groups", "activation"], 1),
    "kernel_shape": [1, 1],
    "axis": 0,
    "equation": "ij,jk",
    "pads": [0] * 4,
    "scales": [1.0],
    "K": 32,
    "N": 32,
    "block_size": 32,
}
OTHER_TYPES = {"int64": TensorProto.INT64, "int32": TensorProto.INT32, "uint8": TensorProto.UINT8}
OTHER_TYPES |= {"bool": TensorProto.BOOL}


def schemas():
    for schema in get_all_operator_schema():
        if f"{schema.domain}.{schema.name}".lstrip(".") in CONVERTIBLE and not schema.deprecated:
            yield schema


def runs_on_cuda(schema, dtype):
    def typed(name, formal):
        if f"tensor({'float16' if dtype == TensorProto.FLOAT16 else 'float'})" in formal.types:
            return helper.make_tensor_value_info(name, dtype, None)
        kinds = (kind for text, kind in OTHER_TYPES.items() if f"tensor({text})" in formal.types)
        return helper.make_tensor_value_info(name, next(kinds, TensorProto.FLOAT), None)

    inputs = [typed(f"x{n}", f) for n, f in enumerate(schema.inputs[: schema.min_input])]
    outputs = [typed(f"y{n}", f) for n, f in enumerate(schema.outputs[: schema.min_output])]
    needed = {name: ATTRIBUTES.get(name, 1) for name, a in schema.attributes.items() if a.required}
    names = ([value.name for value in values] for values in (inputs, outputs))
    node = helper.make_node(schema.name, *names, domain=schema.domain, **needed)
    versions = {"": opset_of(schema), "com.microsoft": 1}
    opsets = [helper.make_opsetid(*item) for item in versions.items()]
    graph = helper.make_graph([node], "one", inputs, outputs)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = ["CUDAExecutionProvider"]
    try:
        ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)
    except Exception:
        return False
    return True


def opset_of(schema):
    return 17 if schema.domain else max(schema.since_version, 7)


if __name__ == "__main__":
    for schema in schemas():
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        if has_half_kernel(name, opset_of(schema)) and runs_on_cuda(schema, TensorProto.FLOAT):
            print(
                "both" if runs_on_cuda(schema, TensorProto.FLOAT16) else "fp32",
                name,
                opset_of(schema),
            )
