// The values of a `NAME=VALUE` option. Each is in the box for its name, or else in the `other` one.

import { element, show } from "../dom.js";
import { name } from "../widgets.js";
import { createControl, textBox, textsOf } from "./controls.js";

export const split = (text) =>
  text
    .match(/^(.*)=(.*)$/s)
    ?.slice(1)
    .map((each) => each.trim()) ?? [];

export function createBoxes(field) {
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
