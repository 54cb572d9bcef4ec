// Sends a form's fields, with a progress bar and a button that stops it.

import { Mistake, request, upload } from "../api.js";
import { element } from "../dom.js";
import { bytes } from "../format.js";
import { button, quiet } from "../widgets.js";
import { totalSize } from "./files.js";

// With less than this to go, the service may have made the job before it learns of a Stop.
const NEARLY_SENT_BYTES = 250_000;

// `onBusy(isBusy)` is told when a sending begins, and when it ends or is stopped.
export function createSending(onBusy) {
  let current = null;
  const bar = element("progress", { "aria-label": "Upload" });
  const figures = quiet();
  const halt = button("Stop", stop, { class: "small" });
  const node = element("div", { class: "progress", hidden: true }, bar, figures, halt);

  function become(attempt) {
    current = attempt;
    (attempt ? addEventListener : removeEventListener)("beforeunload", askToStay);
    node.hidden = !attempt;
    bar.removeAttribute("value");
    figures.textContent = "";
    onBusy(Boolean(attempt));
  }

  // Cutting the request off would hide whether there is a job, so one that is nearly sent goes on.
  function stop() {
    if (current?.left > NEARLY_SENT_BYTES) current.cut.abort();
    become(null);
  }

  // `prepare()` promises `{ path, fields, parts }`. Resolves to the job, or to null after a Stop.
  async function send(prepare) {
    if (current) return null;
    const attempt = { cut: new AbortController(), left: 0 };
    become(attempt);
    let job;
    try {
      const wanted = await prepare();
      if (current === attempt) job = await transmit(attempt, wanted);
    } catch (error) {
      if (current === attempt) throw error;
    } finally {
      attempt.isStopped = current !== attempt;
      if (!attempt.isStopped) become(null);
    }
    if (job && attempt.isStopped) await withdraw(job);
    return attempt.isStopped ? null : job;
  }

  async function transmit(attempt, { path, fields, parts }) {
    // Options go first, so that a mistake in one is refused before the model is stored.
    const body = new FormData();
    for (const [field, text] of fields) body.append(field, text);
    for (const { field, file, name } of parts) body.append(field, file, name);
    attempt.left = totalSize(parts);
    node.scrollIntoView({ block: "nearest" });
    function onProgress(sent, total) {
      attempt.left = total - sent;
      if (current !== attempt) return;
      if (attempt.left) bar.value = sent / total;
      else bar.removeAttribute("value");
      figures.textContent = attempt.left
        ? `${bytes(sent)} of ${bytes(total)}`
        : "Checking the model";
    }
    try {
      return await upload(path, body, onProgress, attempt.cut.signal);
    } catch (refusal) {
      if (!refusal.status) await Promise.all(parts.map(checkUnchanged));
      throw refusal;
    }
  }

  return { node, send, stop };
}

const askToStay = (event) => event.preventDefault();

const withdraw = (job) =>
  request("DELETE", job.links.self).catch(({ status }) => {
    if (status === 404) return;
    throw new Mistake(`Stop came too late for ${job.name}. Delete its job from the list.`);
  });

// A browser will not send a file that was saved again, and reports that as a failed connection.
const checkUnchanged = ({ file, name }) =>
  file
    .slice(0, 1)
    .arrayBuffer()
    .catch(() => {
      throw new Mistake(
        `The file ${name} has changed or moved since it was chosen. Choose it again.`,
        "model",
      );
    });
