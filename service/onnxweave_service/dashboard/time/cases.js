// The typical sizes of a report, as the model names them.

// `cases` are the report's, each with its `index`, its `sizes` in the `dims` that differ between
// them, and those as a `label`. `steady` are the `[dim, size]` pairs that all cases share.
export function gatherCases({ latency, inputs = [] }) {
  const declared = new Map(inputs.map(({ name, dims }) => [name, dims]));
  // An axis without a name is `INPUT[AXIS]`, as is any in a stored report that lists no inputs.
  const open = ([input, shape]) =>
    shape
      .map((size, axis) => [declared.get(input)?.[axis] ?? `${input}[${axis}]`, size])
      .filter(([dim]) => typeof dim === "string");
  const sizes = latency.cases.map(({ shapes }) => new Map(Object.entries(shapes).flatMap(open)));
  const series = (dim) => sizes.map((each) => each.get(dim));
  const varies = (dim) => new Set(series(dim)).size > 1;

  // Of dimensions that are always equal, the first stands for all.
  const alike = Map.groupBy([...sizes[0].keys()].filter(varies), (dim) => series(dim).join());
  const dims = [...alike.values()].map(([first]) => first);
  const cases = latency.cases.map((each, index) => ({
    ...each,
    index,
    sizes: dims.map((dim) => sizes[index].get(dim)),
    label: dims.map((dim) => `${dim}=${sizes[index].get(dim)}`).join(", "),
  }));
  return { cases, dims, steady: [...sizes[0]].filter(([dim]) => !varies(dim)) };
}

// The address counts them from 1.
export const chosenCase = (cases, place) => cases[place.get("size") - 1] ?? cases[0];

export const atSize = ({ label }) => label && ` at ${label}`;
