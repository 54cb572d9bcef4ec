// Shows why a form was refused: beside the field at fault, and in view, until the form is changed.

import { Mistake } from "../api.js";
import { faultBox, showFault } from "../widgets.js";

// The parts of `form` list their fields in `data-field`. Other refusals go at its end.
export function createRefusals(form) {
  const box = Object.assign(faultBox(), { id: "refusal" });
  let blamed = null;

  function clear() {
    showFault(box, "");
    for (const name of ["aria-invalid", "aria-describedby"]) blamed?.removeAttribute(name);
  }

  function show(refusal) {
    clear();
    const places = [...form.querySelectorAll("[data-field]")].filter(
      (place) =>
        place.dataset.field.split(" ").includes(refusal.field) && !place.closest("[hidden]"),
    );
    blamed = culprit(places, refusal.message);
    const place = blamed?.closest("[data-field]") ?? places[0] ?? form;
    place.append(box);
    place.closest("details")?.setAttribute("open", "");
    showFault(box, refusal);
    blamed?.setAttribute("aria-invalid", true);
    blamed?.setAttribute("aria-describedby", box.id);
    blamed?.focus();
    box.scrollIntoView({ block: "nearest" });
  }

  // The browser's own notice cannot reach a control that is folded away.
  function check() {
    const input = form.querySelector("input:invalid");
    if (input) throw new Mistake(input.validationMessage, input.name);
  }

  form.addEventListener("input", clear);
  return { show, clear, check };
}

// The box for the first name that the message quotes. Otherwise the option's own, if it is on show.
function culprit(places, message) {
  const inputs = places
    .flatMap((place) => [...place.querySelectorAll("[name], [data-name]")])
    .filter((input) => !input.closest("[hidden]"));
  const quoted = message.match(/'([^'=]+)['=]/)?.[1];
  return (
    inputs.find(({ dataset }) => quoted && dataset.name === quoted) ??
    inputs.find((input) => input.name)
  );
}
