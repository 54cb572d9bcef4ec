// Cancelling a job, running it again, and deleting it.

import { request } from "../api.js";
import { element } from "../dom.js";
import { button, name } from "../widgets.js";

export const isLive = ({ status }) => status === "queued" || status === "running";

let refused = null; // The latest job whose button failed, as it was then.

// `onDone(what)` gets "cancel" or "delete". `onFault` gets a refusal, and "" once that is stale.
export function jobButtons(job, { onDone, onFault, size }) {
  if (refused?.id === job.id && refused.status !== job.status) {
    refused = null;
    onFault("");
  }
  const control = (what, label, action) => {
    const onclick = async () => {
      onFault("");
      try {
        if (await action()) onDone(what);
      } catch (refusal) {
        if (refusal.status === 404) return onDone(what); // It has been deleted meanwhile.
        refused = job;
        onFault(refusal);
      }
    };
    return button(label, onclick, {
      id: `${what}-${job.id}`,
      class: size,
      "aria-label": `${label} ${job.name}`,
    });
  };
  const again = () => void (location.hash = `#/again/${job.id}`);
  return [
    isLive(job)
      ? control("cancel", "Cancel", () => request("POST", job.links.cancel))
      : control("again", "Run again", again),
    control(
      "delete",
      "Delete",
      async () => (await confirmDelete(job)) && request("DELETE", job.links.self),
    ),
  ];
}

function confirmDelete(job) {
  const loss = isLive(job) ? "It will be stopped." : job.result && "Its result is deleted with it.";
  const dialog = element(
    "dialog",
    { class: "card", "aria-labelledby": "dialog-title" },
    element("h2", { id: "dialog-title" }, "Delete this job?"),
    element("p", {}, name(job.name)),
    element("p", { class: "quiet" }, loss, " This cannot be undone."),
    element(
      "div",
      { class: "actions" },
      button("Keep", () => dialog.close()),
      button("Delete", () => dialog.close("delete"), { class: "danger" }),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "delete");
    }),
  );
}
