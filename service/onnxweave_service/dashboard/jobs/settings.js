// Every option's control, in its place. Those that are folded away are named on the fold.

import { element } from "../dom.js";
import { OPTIONS, describeFields } from "../options.js";
import { name } from "../widgets.js";
import { createControl } from "./controls.js";
import { createSizes } from "./sizes.js";

const SIZES = ["dim", "shape", "static"];
const IN_SIGHT = ["target", "precision"];

export function createSettings() {
  const sizes = createSizes();
  const names = Object.keys(OPTIONS).filter((option) => !SIZES.includes(option));
  const controls = Object.fromEntries(names.map((option) => [option, createControl(option)]));
  const shown = IN_SIGHT.map((option) => controls[option]);
  const folded = Object.values(controls).filter((control) => !shown.includes(control));
  const inside = element("span", { class: "set" });
  const nodes = (some) => some.map((control) => control.node);
  const more = element(
    "details",
    { class: "more-options" },
    element("summary", {}, "More options ", inside),
    element("div", { class: "options" }, sizes.shapeNode, nodes(folded)),
  );
  const read = (some) => some.flatMap((control) => control.read());

  function summarise() {
    const set = describeFields([...sizes.typedShapes(), ...read(folded)]);
    inside.replaceChildren(...set.map((text) => element("span", { class: "badge" }, name(text))));
  }

  return {
    node: element("div", { oninput: summarise }, sizes.node, nodes(shown), more),
    sizes,
    read: () => read([sizes, ...shown, ...folded]),
    fill(fields) {
      for (const part of [sizes, ...shown, ...folded]) part.fill(fields);
      more.open = false;
      summarise();
    },
    // What the files decide is not asked for as well.
    follow({ inputs, graphs, folder }) {
      sizes.offer(inputs);
      const decided = {
        file_name: graphs.length > 0,
        folder: graphs.length > 0 || Boolean(folder),
      };
      for (const [option, isDecided] of Object.entries(decided)) {
        controls[option].node.hidden = isDecided;
        if (isDecided) controls[option].fill([]);
      }
      summarise();
    },
  };
}
