// The upload form: sends the chosen files or the example, shows progress, and opens the new job.

import { request, upload } from "../api.js";
import { element } from "../dom.js";
import { bytes } from "../format.js";
import { button, card, faultBox, quiet, showFault } from "../widgets.js";
import { createFiles } from "./files.js";
import { drawOptions, readOptions } from "./options.js";

const EXAMPLE_SIZES = [
  ["dim", "batch=1"],
  ["dim", "sequence=16"],
];

export function createUpload(maxSize) {
  let stop = null;
  const fault = faultBox();
  const files = createFiles((message) => showFault(fault, message));
  const bar = element("progress", { "aria-label": "Upload" });
  const figures = quiet();
  const halt = button("Stop", () => stop.abort(), { class: "small" });
  const progress = element("div", { class: "progress", hidden: true }, bar, figures, halt);
  const submit = element("button", { class: "primary" }, "Optimise");
  const example = button("Try the example", () => send(exampleFields));
  const actions = element("div", { class: "actions" }, submit, example);
  const form = element("form", { onsubmit }, files.node, drawOptions(), actions, progress, fault);

  async function onsubmit(event) {
    event.preventDefault();
    const chosen = files.fields();
    const size = chosen.reduce((sum, [, file]) => sum + file.size, 0);
    if (!chosen.some(([field]) => field === "model"))
      return showFault(fault, "Choose a model first.");
    if (size > maxSize()) {
      return showFault(
        fault,
        `The upload is ${bytes(size)}, over the limit of ${bytes(maxSize())}.`,
      );
    }
    // Options go first, so that a mistake in one is refused before the model is stored.
    if (await send(() => [...readOptions(form), ...chosen])) files.clear();
  }

  function onProgress(sent, total) {
    bar.value = total && sent / total;
    figures.textContent =
      total && sent === total ? "Checking the model" : `${bytes(sent)} of ${bytes(total)}`;
  }

  function setSending(sending) {
    stop = sending ? new AbortController() : null;
    progress.hidden = !sending;
    submit.ariaDisabled = example.ariaDisabled = sending; // `disabled` would drop the focus.
  }

  async function send(makeFields) {
    if (stop) return null;
    showFault(fault, "");
    bar.value = 0;
    figures.textContent = "";
    setSending(true);
    try {
      const body = new FormData();
      for (const [field, value] of await makeFields()) body.append(field, value);
      const job = stop.signal.aborted ? null : await upload(body, onProgress, stop.signal);
      if (job && form.isConnected) location.hash = `#/jobs/${job.id}`;
      return job;
    } catch (refusal) {
      showFault(fault, refusal.message);
      return null;
    } finally {
      setSending(false);
    }
  }

  addEventListener("beforeunload", (event) => stop && event.preventDefault());
  return { node: card("Optimise a model", null, form), stop: () => stop?.abort() };
}

async function exampleFields() {
  const model = await (await request("GET", "/example.onnx")).blob();
  return [...EXAMPLE_SIZES, ["model", new File([model], "example.onnx")]];
}
