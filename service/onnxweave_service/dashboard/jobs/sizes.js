// The model's inputs, a box for each size that they leave open, and the choice to freeze those.

import { Mistake } from "../api.js";
import { element, show } from "../dom.js";
import { number } from "../format.js";
import { name, quiet } from "../widgets.js";
import { createControl, textBox, textsOf } from "./controls.js";

const NO_NAME = /^([^\p{L}\p{N}_]*|None|null|unk|unknown|-1)$/iu; // As exporters write it.
const SUM = /^\w+(\s*\+\s*\w+)+$/;
const MOST_NAMED = 3;

const isUnnamed = (dim) => typeof dim !== "number" && NO_NAME.test(dim ?? "");

// "past + 1" has the size that "past" is given.
const dimensionsOf = ({ dims }) =>
  (dims ?? [])
    .filter((dim) => typeof dim === "string" && !isUnnamed(dim))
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
    const isFixed = inputs?.every((input) => !needsShape(input) && !dimensionsOf(input).length);
    hint.textContent = isFixed
      ? "the model fixes them all"
      : isFrozen
        ? "the model will take only these"
        : "the model stays dynamic";
    advice.hidden = isFixed;
    advice.textContent = isFrozen
      ? "Give one size for every dimension."
      : "A blank one is chosen for you. For several, write 1, 8.";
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
      throw new Mistake(`To freeze the sizes, give that of '${title}'.`, field);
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

const split = (text) =>
  text
    .match(/^(.*)=(.*)$/s)
    ?.slice(1)
    .map((each) => each.trim()) ?? [];

// The values of a `NAME=VALUE` option. Each is in the box for its name, or else in the `other` one.
function createBoxes(field) {
  let boxes = new Map();
  const other = createControl(field);
  const list = element("div", { class: `boxes ${field}` });

  const boxed = () =>
    [...boxes]
      .filter(([, box]) => box.value.trim())
      .map(([title, box]) => [field, `${title}=${box.value}`]);

  function place(fields) {
    const unplaced = [];
    for (const text of textsOf(fields, field)) {
      const [title, value] = split(text);
      if (boxes.has(title)) boxes.get(title).value = value;
      else unplaced.push([field, text]);
    }
    other.fill(unplaced);
  }

  // `wanted` is `[name, placeholder]` pairs, if the model is known. Then the sizes that only the
  // last model had go with it. Those that were typed under a name stay, to be seen and mended.
  function offer(wanted) {
    const loose = [...(wanted ? [] : boxed()), ...other.read()];
    const boxFor = ([title, placeholder]) => {
      const box = boxes.get(title) ?? textBox({ "data-name": title });
      box.placeholder = placeholder;
      return [title, box];
    };
    boxes = new Map(wanted?.map(boxFor));
    show(list, [...boxes.keys()], () =>
      [...boxes].map(([title, box]) => element("label", {}, name(title), box)),
    );
    place(loose);
  }

  return {
    list,
    other,
    offer,
    read: () => [...boxed(), ...other.read()],
    fill(fields) {
      for (const box of boxes.values()) box.value = "";
      place(fields);
    },
    blanks: (settled) =>
      [...boxes]
        .filter(([title, box]) => !box.value.trim() && !settled.has(title))
        .map(([title, box]) => ({ field, title, box })),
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
