// An option's control. It alone holds the option's value, which `read` and `fill` give as fields.

import { element } from "../dom.js";
import { OPTIONS, isSet } from "../options.js";
import { quiet, tick } from "../widgets.js";

export const textBox = (attributes) =>
  element("input", {
    type: "text",
    spellcheck: "false",
    autocapitalize: "off",
    autocomplete: "off",
    ...attributes,
  });

const INPUTS = {
  text: (name, { example }) => textBox({ name, placeholder: example }),
  number: (name, { limits, usual }) =>
    element("input", { type: "number", name, ...limits, placeholder: usual }),
  choice: (name, { choices }) =>
    element(
      "select",
      { name },
      choices.map((value) => element("option", {}, value)),
    ),
};

export const textsOf = (fields, wanted) =>
  fields.filter(([name]) => name === wanted).map(([, text]) => text);

export function createControl(name) {
  const option = OPTIONS[name];
  const { kind, title, hint, separator } = option;
  const label =
    kind === "flag"
      ? tick(title, { name })
      : element("label", {}, title, " ", quiet(hint), INPUTS[kind](name, option));
  const input = label.control;

  function texts() {
    if (kind === "flag") return input.checked ? [option.value] : [];
    return separator ? input.value.split(separator) : [input.value];
  }

  function fill(fields) {
    const given = textsOf(fields, name);
    if (kind === "flag") input.checked = given.length > 0;
    else
      input.value = given.join(separator ? "; " : ", ") || (kind === "choice" ? option.usual : "");
  }

  return {
    node: element("div", { "data-field": name }, label),
    input,
    read: () =>
      texts()
        .map((text) => [name, text.trim()])
        .filter(isSet),
    fill,
  };
}
