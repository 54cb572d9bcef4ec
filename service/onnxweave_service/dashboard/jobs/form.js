// The form that makes a job: of new files, of the example, or of the files of an earlier job.

import { Mistake, Refusal, request } from "../api.js";
import { element, fill } from "../dom.js";
import { bytes } from "../format.js";
import { fieldsOf } from "../options.js";
import { button, card, name } from "../widgets.js";
import { createFiles, totalSize } from "./files.js";
import { entryOf } from "./picking.js";
import { createRefusals } from "./refusals.js";
import { createSending } from "./sending.js";
import { createSettings } from "./settings.js";

const EXAMPLE_SIZES = { batch: 1, sequence: 16 };

export function createForm(title, maxSize) {
  let earlier = null; // The job that is to run again.
  const form = element("form", { novalidate: true, onsubmit });
  const refusals = createRefusals(form);
  const settings = createSettings();
  const files = createFiles({ onSurvey, onMistake: refusals.show });
  const submit = element("button", { class: "primary" }, "Optimise");
  const example = button("Try the example", () => send(chooseExample));
  // `disabled` would drop the focus.
  const sending = createSending((isBusy) => (submit.ariaDisabled = example.ariaDisabled = isBusy));
  const sent = element("p", { class: "quiet", role: "status" });
  const actions = element("div", { class: "actions" }, submit, example);
  fill(form, files.node, settings.node, actions, sending.node, sent);

  function onSurvey(found) {
    refusals.clear();
    settings.follow(found);
    example.hidden = !files.isEmpty();
  }

  function onsubmit(event) {
    event.preventDefault();
    send();
  }

  async function chooseExample() {
    const model = await (await request("GET", "/example.onnx")).blob();
    if (!files.isEmpty()) return;
    await files.add([entryOf(new File([model], "example.onnx"))]);
    settings.sizes.suggest(EXAMPLE_SIZES);
  }

  async function prepare() {
    const { parts, fields, mistake, entries } = await files.surveyed();
    if (mistake) throw mistake;
    settings.sizes.check();
    refusals.check();
    const fresh = parts.filter(({ file }) => file);
    if (totalSize(fresh) > maxSize()) {
      const sizes = `${bytes(totalSize(fresh))}, over the limit of ${bytes(maxSize())}`;
      throw new Mistake(`The upload is ${sizes}.`, "model");
    }
    const options = settings.read();
    const isRerun = !fresh.some(({ field }) => field === "model");
    const dropsSamples = isRerun && !parts.some(({ field }) => field === "inputs");
    return {
      path: isRerun ? earlier.links.rerun : "/optimize",
      fields: [...options, ...fields, ...(dropsSamples ? [["keep_inputs", "false"]] : [])],
      parts: fresh,
      options,
      entries,
    };
  }

  async function send(choose) {
    refusals.clear();
    fill(sent);
    let wanted;
    try {
      const job = await sending.send(async () => {
        await choose?.();
        return (wanted = await prepare());
      });
      if (job) await finish(job, wanted);
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      refusals.show(error);
    }
  }

  // The form starts afresh, unless the next job has been begun in it meanwhile.
  async function finish(job, { options, entries }) {
    const isUntouched = JSON.stringify(options) === JSON.stringify(settings.read());
    const page = `#/jobs/${job.id}`;
    await files.forget(entries);
    if (!files.isEmpty())
      return fill(sent, "Sent ", element("a", { href: page }, name(job.name)), ".");
    if (isUntouched) settings.fill([]);
    if (form.isConnected) location.hash = page;
  }

  async function runAgain(job) {
    earlier = job;
    await files.useStored(job);
    settings.fill(fieldsOf(job));
    if (!job.can_rerun)
      refusals.show(new Mistake("This job's files are gone. Choose them again.", "model"));
  }

  return {
    node: card(title, null, form),
    runAgain,
    refuse: refusals.show,
    stop: sending.stop,
  };
}
