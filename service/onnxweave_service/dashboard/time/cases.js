// The typical sizes of a report, as the model names them.

import { isUnnamed } from "../dims.js";

const MOST_SETTINGS = 6;

// `cases` are the report's, each with its `index`, its `sizes` in the `dims` that differ between
// them, and those as a `label`. `steady` tells the sizes that all cases share.
export function gatherCases({ latency, inputs = [] }) {
  const declared = new Map(inputs.map(({ name, dims }) => [name, dims]));
  // An axis without a name is `INPUT[AXIS]`, as is any in a stored report that lists no inputs.
  const open = ([input, shape]) =>
    shape.flatMap((size, axis) => {
      const dim = declared.get(input)?.[axis];
      return typeof dim === "number" ? [] : [[isUnnamed(dim) ? `${input}[${axis}]` : dim, size]];
    });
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
  const shared = [...sizes[0]].filter(([dim]) => !varies(dim));
  return { cases, dims, steady: firstFew(shared.map((pair) => pair.join("="))) };
}

// A decoder has dozens of inputs.
export const firstFew = (settings) =>
  settings.slice(0, MOST_SETTINGS).join(", ") + (settings[MOST_SETTINGS] ? ", …" : "");

// The address counts them from 1.
export const chosenCase = (cases, place) => cases[place.get("size") - 1] ?? cases[0];

export const atSize = ({ label }) => label && ` at ${label}`;
