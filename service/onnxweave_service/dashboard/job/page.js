// One job: its stages while it runs, then its report or the reason that it failed.

import { get } from "../api.js";
import { element, fill, show } from "../dom.js";
import { bytes, duration, moment, secondsBetween, sentence } from "../format.js";
import { describeOptions } from "../options.js";
import { badge, empty, faultBox, name, showFault } from "../widgets.js";
import { isLive, jobButtons } from "./actions.js";
import { drawReport } from "./report.js";
import { drawStages } from "./stages.js";

export function createJobPage(id) {
  const path = `/jobs/${encodeURIComponent(id)}`;
  const head = element("div", {});
  const stages = element("div", { class: "course" });
  const result = element("div", { class: "stack" });
  const fault = faultBox();
  const node = element(
    "div",
    { class: "stack" },
    element("div", {}, head, fault),
    result,
    stages,
  );
  let events = null;
  let hasReport = false;

  const handlers = {
    onDone: (what) => what === "delete" && location.replace("#/"),
    onFault: (message) => showFault(fault, message),
  };

  function draw(job) {
    if (!node.isConnected) return;
    document.title = `${job.name} · ${job.status} · onnxweave`;
    show(head, { ...job, stage: null, stages: null, progress: null }, () =>
      drawHead(job, handlers),
    );
    show(stages, job, () => [job.error && drawError(job), drawStages(job)]);
  }

  // A browser allows a host few connections, so a hidden page gives up its stream too.
  function leave() {
    events?.close();
    events = null;
  }

  function follow(job) {
    events = new EventSource(job.links.events);
    events.onerror = leave; // The next refresh learns why.
    events.onmessage = ({ data }) => {
      const latest = JSON.parse(data);
      draw(latest);
      if (!isLive(latest)) leave();
    };
  }

  async function refresh() {
    if (events) return;
    try {
      const job = await get(path);
      draw(job);
      if (isLive(job) && !events && node.isConnected && !document.hidden) follow(job);
      if (job.result && !hasReport) {
        fill(result, element("p", {}, job.result.summary), empty("Loading the report…"));
        const report = await get(job.links.report);
        if (!hasReport) fill(result, drawReport(job, report));
        hasReport = true;
      }
    } catch (refusal) {
      if (refusal.status !== 404) throw refusal;
      show(node, null, drawMissing);
    }
  }

  return { node, refresh, leave };
}

const drawMissing = () =>
  element(
    "div",
    { class: "card" },
    element("h1", {}, "No such job"),
    element("p", {}, "It was deleted, has expired, or belongs to another token."),
    element("a", { href: "#/" }, "All jobs"),
  );

function drawHead(job, handlers) {
  const link = (label, href, kind = "") =>
    element("a", { class: `button ${kind}`, href, download: "" }, label);
  const what = job.result?.is_folder ? "folder" : "model";
  const downloads = job.result && [
    link(`Download ${what} (${bytes(job.result.size)})`, job.links.model, "primary"),
    element(
      "a",
      { class: "button", href: job.links.report, download: `${job.id}.report.json` },
      "Report",
    ),
    link("Runtime library", "/runtime"),
  ];
  return [
    element(
      "div",
      { class: "title" },
      element(
        "h1",
        {},
        name(job.name),
        " ",
        element("span", { role: "status" }, badge(job.status)),
      ),
      element("div", { class: "actions" }, downloads, jobButtons(job, handlers)),
    ),
    element(
      "ul",
      { class: "meta quiet" },
      describe(job).map((each) => element("li", {}, each)),
    ),
  ];
}

function describe(job) {
  const source = element("a", { href: `#/jobs/${job.reused_from}` }, "an identical job");
  return [
    `Submitted ${moment(job.created_at)}`,
    job.reused_from
      ? ["result reused from ", source]
      : job.started_at &&
        job.finished_at &&
        `ran ${duration(secondsBetween(job.started_at, job.finished_at))}`,
    job.attempts > 1 && `attempt ${job.attempts}`,
    ...describeOptions(job).map(name),
    job.expires_at && `kept until ${moment(job.expires_at)}`,
    element("code", {}, job.id),
  ].filter(Boolean);
}

function drawError({ error, stage }) {
  const heading = `Failed${stage ? ` during ${stage}` : ""} (${error.code})`;
  return element(
    "p",
    { class: "fault", role: "alert" },
    element("strong", {}, heading),
    "\n",
    sentence(error.detail),
  );
}
