// The first page: the upload form beside the list of jobs.

import { element } from "../dom.js";
import { createList } from "./list.js";
import { createUpload } from "./upload.js";

export function createJobsPage() {
  let maxSize = Infinity;
  const list = createList();
  const form = createUpload(() => maxSize);
  const title = element("h1", { class: "unseen" }, "Jobs");
  return {
    node: element("div", { class: "home" }, title, form.node, list.node),
    stopUpload: form.stop,
    refresh(health) {
      maxSize = health.limits.max_upload_size;
      return list.refresh();
    },
  };
}
