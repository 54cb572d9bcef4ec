// What the form needs of an ONNX file: its inputs, and the files that hold its weights.

import { decode } from "./protobuf.js";

// The field numbers are onnx.proto's. `parts` leads to every tensor, at any depth.
const parts = (kinds) =>
  Object.fromEntries(Object.entries(kinds).map(([number, kind]) => [number, ["parts", kind]]));
const SCHEMA = {
  Model: { 7: ["graph", "Graph"], ...parts({ 25: "Function" }) },
  Graph: {
    5: ["initializers", "Tensor"],
    11: ["inputs", "Value"],
    ...parts({ 1: "Node", 15: "Sparse" }),
  },
  Function: parts({ 7: "Node", 11: "Attribute" }),
  Node: parts({ 5: "Attribute" }),
  Attribute: parts({ 5: "Tensor", 6: "Graph", 10: "Tensor", 11: "Graph", 22: "Sparse" }),
  Sparse: parts({ 1: "Tensor", 2: "Tensor" }),
  Tensor: { 8: ["name", "text"], 13: ["external", "Entry"] },
  Entry: { 1: ["key", "text"], 2: ["value", "text"] },
  Value: { 1: ["name", "text"], 2: ["type", "Type"] },
  Type: {
    1: ["tensor", "TensorType"],
    4: ["sequence", "Holder"],
    5: ["map", "Map"],
    9: ["optional", "Holder"],
  },
  Holder: { 1: ["type", "Type"] },
  Map: {},
  TensorType: { 1: ["element", "number"], 2: ["shape", "Shape"] },
  Shape: { 1: ["dims", "Dimension"] },
  Dimension: { 1: ["size", "number"], 2: ["name", "text"] },
};

// NumPy's names, by ONNX's numbers.
const TYPES = `unknown float32 uint8 int8 uint16 int16 int32 int64 str bool float16 float64 uint32
  uint64 complex64 complex128 bfloat16`.split(/\s+/);

// `inputs` are as a job's `model_inputs`. Throws if the file is no ONNX model.
export async function readGraph(blob) {
  const model = await decode(blob, SCHEMA, "Model");
  const [{ inputs = [], initializers = [] }] = model.graph;
  const constants = new Set(initializers.map(({ name }) => name?.[0]));
  return {
    inputs: inputs
      .map(({ name, type }) => ({ name: name?.[0] ?? "", ...described(type?.[0]) }))
      .filter(({ name }) => !constants.has(name)),
    locations: [...new Set(locations(model))],
  };
}

// As for the optimizer, a sequence is its tensors with one more axis.
function described({ tensor, sequence, optional, map } = {}) {
  if (optional) return described(optional[0].type?.[0]);
  if (sequence) {
    const { type, dims } = described(sequence[0].type?.[0]);
    return { type, dims: dims && [null, ...dims] };
  }
  if (!tensor) return { type: map ? "map" : TYPES[0], dims: [] };
  const [{ element: [code] = [0], shape }] = tensor;
  return { type: TYPES[code] ?? `type ${code}`, dims: shape ? axes(shape[0]) : null };
}

// Some exporters write -1 for an open size, which reads as a huge one.
const axes = ({ dims = [] }) =>
  dims.map(({ size, name }) => (size?.[0] < 2 ** 63 ? size[0] : name?.[0] || null));

function* locations({ graph = [], initializers = [], parts = [], external = [] }) {
  for (const { key, value } of external) if (key?.[0] === "location" && value) yield value[0];
  for (const inner of [graph, initializers, parts].flat()) yield* locations(inner);
}
