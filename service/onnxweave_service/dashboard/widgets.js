// The small parts that every page uses.

import { element, fill, show } from "./dom.js";
import { number, sentence } from "./format.js";

const ROWS_AT_A_TIME = 200;
const MEMBER_COLOURS = 8;

export const badge = (status) => element("span", { class: `badge ${status}` }, status);

export const quiet = (...children) => element("span", { class: "quiet" }, children);

// Someone else's text. Its writing direction cannot reorder what stands around it.
export const name = (text) => element("bdi", { class: "name" }, text);

// The optimizer's advice, which names fields between backticks.
export const advice = (text) =>
  text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

export const empty = (text) => element("p", { class: "empty" }, text);

export const button = (label, onclick, attributes = {}) =>
  element("button", { type: "button", onclick, ...attributes }, label);

export const tick = (label, attributes) =>
  element(
    "label",
    { class: "inline" },
    element("input", { type: "checkbox", ...attributes }),
    label,
  );

// The class that colours a fused group's member, in the graph and in its PTX alike.
export const memberClass = (index) => (index < 0 ? "glue" : `member-${index % MEMBER_COLOURS}`);

export function card(title, note, ...children) {
  const heading = element("h2", {}, title, note && [" ", quiet(note)]);
  return element("section", { class: "card", "aria-label": title }, heading, children);
}

export const faultBox = () => element("p", { class: "fault", role: "alert", hidden: true });

// `reason` is a text or a `Refusal`. An empty text clears the box.
export function showFault(box, reason) {
  const message = reason.message ?? reason;
  box.hidden = !message;
  box.classList.toggle("passing", reason.isPassing === true);
  show(box, message, () => sentence(message));
}

// For when the service is back, or the user is signed in again.
export function clearPassingFaults() {
  for (const box of document.querySelectorAll(".fault.passing")) showFault(box, "");
}

export function facts(pairs) {
  const pair = ([term, value]) => [element("dt", {}, term), element("dd", {}, value)];
  return element("dl", { class: "facts" }, pairs.map(pair));
}

// A column is its title, or `[title, class]`. `cells` makes an item's row, once it is on show.
export function table(columns, items, cells, { atATime = ROWS_AT_A_TIME } = {}) {
  const specs = columns.map((column) => [column].flat());
  const row = (tag, contents) =>
    element(
      "tr",
      {},
      contents.map((cell, index) =>
        element(tag, { class: specs[index][1], "data-title": specs[index][0] }, cell),
      ),
    );
  const body = element("tbody", {});
  const more = button("", extend, { class: "more" });
  function extend() {
    const next = items.slice(body.rows.length, body.rows.length + atATime);
    body.append(...next.map((item) => row("td", cells(item))));
    const left = items.length - body.rows.length;
    more.hidden = !left;
    more.textContent = `Show more (${number(left)} left)`;
  }
  extend();
  const head = element(
    "thead",
    {},
    row(
      "th",
      specs.map(([title]) => title),
    ),
  );
  const whole = element("table", { class: "titled" }, head, body);
  return element("div", { class: "scroll" }, whole, more);
}

// `draw(matching)` under a search box. `text(item)` is what is searched.
export function filtered(label, items, text, draw) {
  const results = element("div", {}, draw(items));
  const oninput = ({ target }) => {
    const wanted = target.value.trim().toLowerCase();
    const matching = items.filter((item) => text(item).toLowerCase().includes(wanted));
    fill(results, matching.length ? draw(matching) : empty("Nothing matches."));
  };
  const attributes = { type: "search", class: "filter", placeholder: label, "aria-label": label };
  return [element("input", { ...attributes, oninput }), results];
}

// `source` is the element whose text is copied. A page served over plain HTTP has no clipboard,
// unless it is on loopback, so there the text is selected instead.
export function copyButton(label, source, text = source.textContent) {
  const control = button("Copy", copy, { class: "small", "aria-label": label });
  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
      control.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(source);
      control.textContent = "Selected";
    }
    setTimeout(() => (control.textContent = "Copy"), 1500);
  }
  return control;
}
