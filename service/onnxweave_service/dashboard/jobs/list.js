// The live list of jobs, a page at a time.

import { Refusal, get } from "../api.js";
import { element, fill, show } from "../dom.js";
import { duration, moment, secondsBetween, sentence } from "../format.js";
import { jobButtons } from "../job/actions.js";
import { badge, button, card, empty, faultBox, name, quiet, showFault } from "../widgets.js";

const PAGE_SIZE = 20;
const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];
const COLUMNS = ["Model", "Status", "Result", "Submitted", "Ran", "Actions"];

export function createList() {
  const body = element("tbody", {});
  const head = element(
    "thead",
    {},
    element(
      "tr",
      {},
      COLUMNS.map((title) => element("th", {}, title)),
    ),
  );
  const table = element("table", { class: "jobs", hidden: true }, head, body);
  const footer = element("div", {});
  const fault = faultBox();
  const held = element(
    "span",
    { class: "quiet held", hidden: true },
    "Held while you point at a button",
  );
  const filter = element(
    "select",
    { "aria-label": "Status", onchange: () => go([firstPage()]) },
    element("option", { value: "" }, "All"),
    STATUSES.map((status) => element("option", {}, status)),
  );
  const firstPage = () => `/jobs?limit=${PAGE_SIZE}${filter.value && `&status=${filter.value}`}`;
  let trail = [firstPage()]; // The address of each page up to the one shown.
  let rows = new Map();
  let turn = 0;

  const onFault = (reason) => showFault(fault, reason);
  function go(pages) {
    trail = pages;
    onFault("");
    // The banner tells of a service that fails.
    refresh().catch((error) => error instanceof Refusal || reportError(error));
  }
  const handlers = { onDone: () => go(trail), onFault, size: "small" };

  // A touch leaves `:hover` behind, though no pointer is there.
  const isAimedAt = () =>
    matchMedia("(hover: hover)").matches && Boolean(body.querySelector("td:last-child:hover"));

  async function refresh() {
    const mine = ++turn;
    const { jobs, next } = await get(trail.at(-1));
    if (mine !== turn) return;

    // Rows and cells are kept while they hold, so that a refresh does not undo a click under way.
    const latest = new Map(jobs.map((job) => [job.id, rows.get(job.id) ?? blankRow()]));
    for (const job of jobs) update(latest.get(job.id), job, handlers);
    for (const [id, row] of rows) row.classList.toggle("gone", !latest.has(id));
    const isMoved = [...rows.keys()].join() !== [...latest.keys()].join();
    held.hidden = !(isMoved && isAimedAt());
    if (!held.hidden) return;
    if (!jobs.length && trail.length > 1) return go(trail.slice(0, -1));
    rows = latest;
    if (isMoved) fill(body, [...rows.values()]);
    table.hidden = !jobs.length;

    const none = filter.value
      ? `No ${filter.value} jobs.`
      : "No jobs yet. Send a model, or try the example.";
    show(footer, [trail, next, table.hidden], () => [
      !jobs.length && empty(none),
      element(
        "div",
        { class: "actions pager" },
        trail.length > 1 &&
          button("Newer", () => go(trail.slice(0, -1)), { id: "newer", class: "small" }),
        next && button("Older", () => go([...trail, next]), { id: "older", class: "small" }),
      ),
    ]);
  }

  const node = card("Jobs", null, table, fault, footer);
  node.firstChild.append(held, filter);
  return { node, refresh };
}

const blankRow = () =>
  element(
    "tr",
    {},
    COLUMNS.map(() => element("td", {})),
  );

function update(row, job, handlers) {
  const [model, status, result, submitted, ran, actions] = row.cells;
  const seconds =
    job.started_at && job.finished_at && secondsBetween(job.started_at, job.finished_at);
  // Each cell is cut to the row's height, so that a job that ends does not push the rows below it.
  const brief = (text, ...content) => element("div", { class: "brief", title: text }, content);
  const outcome = job.result?.summary ?? job.error?.detail;
  show(model, job.name, () =>
    brief(
      job.name,
      element("a", { id: `open-${job.id}`, href: `#/jobs/${job.id}` }, name(job.name)),
    ),
  );
  show(status, job.status, () => badge(job.status));
  const stage = job.status === "running" && `${job.stage ?? ""} ${Math.floor(100 * job.progress)}%`;
  show(result, [outcome, stage], () =>
    brief(outcome, job.result ? outcome : quiet(stage || sentence(outcome ?? ""))),
  );
  show(submitted, job.created_at, () => moment(job.created_at));
  show(ran, seconds, () => (job.reused_from ? "reused" : seconds !== null && duration(seconds)));
  show(actions, job.status, () => element("div", { class: "actions" }, jobButtons(job, handlers)));
}
