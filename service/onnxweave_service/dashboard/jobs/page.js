// The first page: the form beside the list of jobs. With `againId`, the form starts from that job.

import { Mistake, get } from "../api.js";
import { element } from "../dom.js";
import { createForm } from "./form.js";
import { createList } from "./list.js";

export function createJobsPage(againId) {
  let maxSize = Infinity;
  const list = createList();
  const form = createForm(againId ? "Run again" : "Optimise a model", () => maxSize);
  const title = element("h1", { class: "unseen" }, "Jobs");
  form.node.hidden = Boolean(againId);

  async function fillForm() {
    try {
      const job = await get(`/jobs/${againId}`);
      if (!form.node.hidden) return;
      form.node.hidden = false;
      await form.runAgain(job);
    } catch (refusal) {
      if (refusal.status !== 404) throw refusal;
      form.node.hidden = false;
      form.refuse(new Mistake("That job is gone. Choose its files again.", "model"));
    }
  }

  return {
    node: element("div", { class: "home" }, title, form.node, list.node),
    stopUpload: form.stop,
    async refresh(health) {
      maxSize = health.limits.max_upload_size;
      await Promise.all([form.node.hidden && fillForm(), list.refresh()]);
    },
  };
}
