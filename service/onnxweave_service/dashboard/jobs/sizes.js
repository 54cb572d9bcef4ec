// The model's inputs, a box for each size that they leave open, and the choice to freeze those.

import { Mistake } from "../api.js";
import { isNamed, isUnnamed } from "../dims.js";
import { element, fill, show } from "../dom.js";
import { number } from "../format.js";
import { name, quiet } from "../widgets.js";
import { createBoxes, split } from "./boxes.js";
import { createControl } from "./controls.js";

const SUM = /^\w+(\s*\+\s*\w+)+$/;
const MOST_NAMED = 3;

// "past + 1" has the size that "past" is given.
const dimensionsOf = ({ dims }) =>
  (dims ?? [])
    .filter(isNamed)
    .flatMap((dim) =>
      SUM.test(dim) ? dim.split(/\s*\+\s*/).filter((term) => /\D/.test(term)) : dim,
    );

const needsShape = ({ dims }) => !dims || dims.some(isUnnamed);

const spelled = (dims) => dims?.map((dim) => dim ?? "?").join(" × ") ?? "any shape";

export function createSizes() {
  let inputs = null;
  const dims = createBoxes("dim");
  const shapes = createBoxes("shape");
  const freeze = createControl("static");
  const hint = quiet();
  const advice = element("p", { class: "quiet" });
  const declared = element("ul", { class: "inputs", "aria-label": "The model's inputs" });
  const node = element(
    "fieldset",
    { oninput: explain },
    element("legend", {}, "Typical sizes ", hint),
    declared,
    element("div", { "data-field": "dim" }, dims.list, dims.other.node),
    element("div", { "data-field": "shape" }, shapes.list),
    advice,
    freeze.node,
  );

  function explain() {
    const isFrozen = freeze.input.checked;
    const hasDims = inputs?.some((input) => dimensionsOf(input).length) ?? true;
    const hasShapes = inputs?.some(needsShape);
    const isFixed = !hasDims && !hasShapes;
    hint.textContent = isFixed
      ? "the model fixes them all"
      : isFrozen
        ? "the model will take only these"
        : "the model stays dynamic";
    advice.hidden = isFixed;
    fill(
      advice,
      hasDims && `A dimension takes one size${isFrozen ? "" : ", or several (1, 8)"}. `,
      hasShapes && "An input takes one whole shape (1x128). ",
      isFrozen ? "Leave none out." : "The optimizer chooses what you leave out.",
    );
  }

  function offer(known) {
    inputs = known;
    show(declared, inputs, () => inputs && drawInputs(inputs));
    dims.offer(inputs?.flatMap(dimensionsOf).map((dim) => [dim, "auto"]));
    shapes.offer(inputs?.filter(needsShape).map((input) => [input.name, spelled(input.dims)]));
    dims.other.node.hidden = inputs && !dims.other.read().length;
    explain();
  }

  // The boxes whose size the optimizer would have to choose.
  function blanks() {
    const shaped = new Set(shapes.read().map(([, text]) => split(text)[0]));
    const given = (inputs ?? []).filter((input) => shaped.has(input.name));
    const settled = new Set(given.flatMap(dimensionsOf));
    return [...dims.blanks(settled), ...shapes.blanks(shaped)];
  }

  function check() {
    if (!freeze.input.checked) return;
    if (!inputs && !dims.read().length && !shapes.read().length) {
      throw new Mistake("To freeze the sizes, give them.", "dim");
    }
    for (const { field, title } of blanks()) {
      throw new Mistake(`To freeze the sizes, give one for '${title}'.`, field);
    }
  }

  return {
    node,
    shapeNode: shapes.other.node,
    typedShapes: shapes.other.read,
    offer,
    check,
    suggest(sizes) {
      for (const { title, box } of blanks()) box.value = sizes[title] ?? "";
    },
    read: () => [dims, shapes, freeze].flatMap((part) => part.read()),
    fill(fields) {
      for (const part of [dims, shapes, freeze]) part.fill(fields);
      offer(inputs);
    },
  };
}

// Inputs of one type and shape share a line, since a decoder has dozens of caches.
function drawInputs(inputs) {
  const alike = Map.groupBy(inputs, ({ type, dims }) => `${type}, ${spelled(dims) || "scalar"}`);
  return [...alike].map(([kind, group]) => {
    const named = group.slice(0, group.length > MOST_NAMED ? 1 : MOST_NAMED);
    return element(
      "li",
      {},
      element("code", {}, name(named.map((input) => input.name).join(", "))),
      named.length < group.length && quiet(` and ${number(group.length - 1)} more`),
      element("div", { class: "quiet" }, name(kind)),
    );
  });
}
