// An axis of a model's input, as the model declares it: a fixed size, a name, or null.

const NO_NAME = /^([^\p{L}\p{N}_]*|None|null|unk|unknown|-1)$/iu; // As exporters write it.

// Two such axes need not be equal, and only a whole shape can give one its size.
export const isUnnamed = (dim) => typeof dim !== "number" && NO_NAME.test(dim ?? "");

export const isNamed = (dim) => typeof dim === "string" && !isUnnamed(dim);
