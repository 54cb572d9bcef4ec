// Chooses the page from the address's fragment, and keeps it and the service's health up to date.
//
// A page is `{ node, refresh, leave }`. `refresh(health)` is called every second while it is seen.

import { Refusal, get } from "./api.js";
import { ignoreStrayClicks } from "./clicks.js";
import { byId, fill } from "./dom.js";
import { sentence } from "./format.js";
import { showBanner } from "./health/banner.js";
import { createHealthPage } from "./health/page.js";
import { createJobPage } from "./job/page.js";
import { createJobsPage } from "./jobs/page.js";
import { createSignIn, currentSession, signOut } from "./sign-in.js";
import { clearPassingFaults, showFault } from "./widgets.js";

const REFRESH_MILLISECONDS = 1000;
const HEALTH_MILLISECONDS = 2500;
const SIGNED_OUT = { required: true, signed_in: false };

// Tabs share the cookie, and a hidden one asks the service nothing.
const otherTabs = new BroadcastChannel("session");

let session = null; // Until the service has said.
let page = null;
// The `fresh` form outlasts a visit to another page, with its upload. It and the form to run
// `again` outlast a sign-in that ends. `mark` says whose they are.
let forms = {};
let health = { value: null, at: -Infinity };
let isFailing = false;
let turn = 0;

function pageFor(fragment) {
  if (!session.signed_in) return createSignIn(session, enterEverywhere);
  if (fragment === "#/health") return createHealthPage();
  const [, route, id] = fragment.match(/^#(?:\/(jobs|again)\/)?([\w-]+)(?:\?|$)/) ?? [];
  if (route !== "again") return id ? createJobPage(id) : (forms.fresh ??= createJobsPage());
  return (forms.again ??= createJobsPage(id));
}

function open() {
  const first = !page;
  page?.leave?.();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  document.title = "onnxweave";
  page = pageFor(location.hash);
  fill(byId("page"), page.node);
  const onHealth = location.hash === "#/health";
  byId("nav-health").ariaCurrent = session.signed_in && onHealth ? "page" : null;
  byId("nav-jobs").ariaCurrent = session.signed_in && !onHealth ? "page" : null;
  scrollTo(0, 0);
  (page.node.querySelector("[autofocus]") ?? (first ? null : byId("page")))?.focus({
    preventScroll: true,
  });
  poll();
}

// Nothing of one token stays on the page, or goes on, into another's sign-in or past a sign-out.
function enter(next) {
  if (!next.mark || next.mark !== forms.mark) {
    for (const form of [forms.fresh, forms.again]) form?.stopUpload();
    forms = { mark: next.mark };
  }
  session = next;
  health.at = -Infinity;
  byId("sign-out").hidden = !(session.required && session.signed_in);
  showFault(byId("sign-out-fault"), "");
  open();
  clearPassingFaults();
}

function enterEverywhere(next) {
  otherTabs.postMessage({ ...next, cause: "other tab" });
  enter(next);
}

// Health comes first, since it can say why the job store tells nothing of the sign-in.
async function refresh() {
  if (performance.now() - health.at > HEALTH_MILLISECONDS) {
    health = { value: await get("/health"), at: performance.now() };
  }
  if (!session) return enter(await currentSession());
  await page.refresh?.(health.value);
}

// A later call takes over from an earlier one.
async function poll() {
  const mine = ++turn;
  while (mine === turn && !document.hidden) {
    let refusal = null;
    try {
      await refresh();
    } catch (error) {
      if (!(error instanceof Refusal)) reportError(error);
      refusal = error;
    }
    if (mine !== turn) return;
    if (refusal?.status === 401) return enter({ ...SIGNED_OUT, cause: "ended", mark: forms.mark });
    if (isFailing && !refusal) clearPassingFaults();
    isFailing = Boolean(refusal);
    showBanner(health.value, refusal);
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  }
}

byId("sign-out").addEventListener("click", () =>
  signOut().then(
    () => enterEverywhere(SIGNED_OUT),
    ({ message }) =>
      showFault(byId("sign-out-fault"), `You are still signed in. ${sentence(message)}`),
  ),
);
otherTabs.addEventListener("message", ({ data }) => enter(data));
addEventListener("hashchange", () => {
  delete forms.again;
  showFault(byId("sign-out-fault"), "");
  if (session) open();
});
document.addEventListener("visibilitychange", () => (document.hidden ? page?.leave?.() : poll()));
ignoreStrayClicks();
poll();
