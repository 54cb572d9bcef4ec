// Takes files and folders from the browser's choosers and from drops.
//
// An entry is `{ name, size, file, open }`. The name of one in a folder is its path, from that
// folder's own name on.

import { Mistake } from "../api.js";
import { element } from "../dom.js";
import { number } from "../format.js";
import { button, quiet } from "../widgets.js";

const MOST_FILES = 10_000; // The service's limit.

export const entryOf = (file, name = file.webkitRelativePath || file.name) => ({
  name,
  size: file.size,
  file,
  open: async () => file,
});

const pickers = new WeakMap();

// The whole window takes a drop: a near miss would otherwise leave the page for the file.
function ondrag(event) {
  const zone = document.querySelector(".drop");
  if (!zone || !event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  zone.classList.toggle("over", event.type === "dragover");
  if (event.type === "drop") pickers.get(zone)(dropped(event.dataTransfer));
}
for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, ondrag);

// `onPick(entries)` is given a promise of them.
export function createPicker(onPick) {
  function onchange({ target }) {
    onPick(Promise.resolve([...target.files].map((file) => entryOf(file))));
    target.value = "";
  }
  const input = element("input", { type: "file", multiple: true, class: "unseen", onchange });
  function chooseFolder() {
    element("input", { type: "file", webkitdirectory: true, onchange }).click();
  }
  const title = element("strong", {});
  const hint = quiet();
  const node = element(
    "div",
    { class: "drop" },
    title,
    hint,
    element(
      "div",
      { class: "actions" },
      element("label", { class: "button small" }, input, "Choose files"),
      button("Choose a folder", chooseFolder, { class: "small" }),
    ),
  );

  pickers.set(node, onPick);

  function invite(heading, advice) {
    title.textContent = heading;
    hint.textContent = advice;
  }
  return { node, invite, focus: () => input.focus() };
}

async function dropped(transfer) {
  const entries = [];
  async function walk(item) {
    const name = item.fullPath.slice(1);
    if (entries.length > MOST_FILES) {
      throw new Mistake(`A folder may have at most ${number(MOST_FILES)} files.`, "model");
    }
    const unreadable = () => new Mistake(`The browser cannot read ${name}.`, "model");
    const ask = (call) =>
      new Promise((resolve, reject) => call(resolve, () => reject(unreadable())));
    const isAlone = items.length === 1 && !name.includes("/");
    if (item.name.startsWith(".") && !isAlone) return entries.push({ name: `${name}/` });
    if (item.isFile) return entries.push(entryOf(await ask(item.file.bind(item)), name));
    const reader = item.createReader();
    for (let batch; (batch = await ask(reader.readEntries.bind(reader))).length;) {
      for (const inner of batch) await walk(inner);
    }
  }
  // The browser empties `transfer` at the first wait.
  const items = [...transfer.items]
    .filter(({ kind }) => kind === "file")
    .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  for (const [item, file] of items) {
    if (item?.isDirectory) await walk(item);
    else entries.push(entryOf(file));
  }
  return entries;
}
