// Chooses the page from the address's fragment, and keeps it and the service's health up to date.
//
// A page is `{ node, refresh, leave }`. `refresh(health)` is called every second while it is seen.

import { Refusal, get, request } from "./api.js";
import { byId, fill } from "./dom.js";
import { sentence } from "./format.js";
import { showBanner } from "./health/banner.js";
import { createHealthPage } from "./health/page.js";
import { createJobPage } from "./job/page.js";
import { createJobsPage } from "./jobs/page.js";
import { createSignIn } from "./sign-in.js";
import { showFault } from "./widgets.js";

const REFRESH_MILLISECONDS = 1000;
const HEALTH_MILLISECONDS = 2500;
const SIGNED_IN = { required: true, signed_in: true };
const SIGNED_OUT = { required: true, signed_in: false };

// Tabs share the cookie, and a hidden one asks the service nothing.
const otherTabs = new BroadcastChannel("session");

let signedIn = null; // Until the service has said.
let page = null;
let jobsPage = null; // Kept, so that an upload goes on while another page is open.
let health = { value: null, at: -Infinity };
let turn = 0;

function pageFor(fragment) {
  if (!signedIn) return createSignIn(() => enterEverywhere(SIGNED_IN));
  if (fragment === "#/health") return createHealthPage();
  const id = fragment.match(/^#(?:\/jobs\/)?([\w-]+)(?:\?|$)/)?.[1];
  return id ? createJobPage(id) : (jobsPage ??= createJobsPage());
}

function open() {
  const first = !page;
  page?.leave?.();
  document.title = "onnxweave";
  page = pageFor(location.hash);
  fill(byId("page"), page.node);
  const onHealth = location.hash === "#/health";
  byId("nav-health").ariaCurrent = signedIn && onHealth ? "page" : null;
  byId("nav-jobs").ariaCurrent = signedIn && !onHealth ? "page" : null;
  scrollTo(0, 0);
  (page.node.querySelector("[autofocus]") ?? (first ? null : byId("page")))?.focus({
    preventScroll: true,
  });
  poll();
}

// Nothing of one sign-in stays on the page, or goes on, into the next.
function enter(session) {
  signedIn = session.signed_in;
  jobsPage?.stopUpload();
  jobsPage = null;
  document.querySelector("dialog")?.close();
  health.at = -Infinity;
  byId("sign-out").hidden = !(session.required && signedIn);
  showFault(byId("sign-out-fault"), "");
  open();
}

function enterEverywhere(session) {
  otherTabs.postMessage(session);
  enter(session);
}

// Health comes first, since it can say why the job store tells nothing of the sign-in.
async function refresh() {
  if (performance.now() - health.at > HEALTH_MILLISECONDS) {
    health = { value: await get("/health"), at: performance.now() };
  }
  if (signedIn === null) return enter(await get("/session"));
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
    if (refusal?.status === 401) return enter(SIGNED_OUT);
    showBanner(health.value, refusal);
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  }
}

byId("sign-out").addEventListener("click", () =>
  request("DELETE", "/session").then(
    () => enterEverywhere(SIGNED_OUT),
    ({ message }) =>
      showFault(byId("sign-out-fault"), `You are still signed in. ${sentence(message)}`),
  ),
);
otherTabs.addEventListener("message", ({ data }) => enter(data));
addEventListener("hashchange", () => signedIn !== null && open());
document.addEventListener("visibilitychange", () => (document.hidden ? page?.leave?.() : poll()));
poll();
