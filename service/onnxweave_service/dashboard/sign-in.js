// Exchanges a token for the service's cookie, and ends that. The page does not keep the token.
//
// A session is the service's `{ required, signed_in }`, with a `mark` of the token: enough to tell
// whether the next sign-in is the same user's, and far too little to learn the token from.

import { get, request } from "./api.js";
import { element } from "./dom.js";
import { faultBox, showFault } from "./widgets.js";

const MARK_KEY = "onnxweave.mark";
const MARKS = 65_521;

const CAUSES = {
  ended: "Your sign-in has ended: it expired, or was ended elsewhere, or its token was withdrawn.",
  "other tab": "You signed out in another tab.",
};
const KEPT = " With the same token, the form is as you left it.";

const markOf = (token) =>
  String([...token].reduce((sum, letter) => (sum * 257 + letter.codePointAt(0)) % MARKS, 0));

export async function currentSession() {
  const session = await get("/session");
  const hasToken = session.required && session.signed_in;
  return { ...session, mark: hasToken ? localStorage.getItem(MARK_KEY) : null };
}

export async function signOut() {
  await request("DELETE", "/session");
  localStorage.removeItem(MARK_KEY);
}

// `cause` is why the last sign-in is over, if the user may not know. A `mark` keeps its form.
export function createSignIn({ cause, mark }, onSignedIn) {
  const fault = faultBox();
  const token = element("input", {
    type: "password",
    autocomplete: "current-password",
    required: true,
    autofocus: true,
  });
  async function onsubmit(event) {
    event.preventDefault();
    try {
      const given = token.value.trim();
      await request("POST", "/session", { token: given });
      const session = await get("/session");
      if (!session.signed_in) {
        return showFault(
          fault,
          "The token is right, but the browser did not keep the cookie. Allow it.",
        );
      }
      localStorage.setItem(MARK_KEY, markOf(given));
      onSignedIn({ ...session, mark: markOf(given) });
    } catch (refusal) {
      showFault(fault, refusal);
      token.select();
    }
  }
  const node = element(
    "form",
    { class: "card sign-in", onsubmit, oninput: () => showFault(fault, "") },
    element("h1", {}, "Sign in"),
    cause && element("p", { class: "fault warn", role: "status" }, CAUSES[cause], mark && KEPT),
    element(
      "p",
      { class: "quiet" },
      "Ask whoever runs this service for a token. Each sees only its own jobs.",
    ),
    element("label", {}, "Token", token),
    element("button", { class: "primary" }, "Sign in"),
    fault,
  );
  return { node };
}
