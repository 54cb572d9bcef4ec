// Requests to the service.

const PATIENCE_MILLISECONDS = 30_000;

// `status` is 0 when there was no answer.
export class Refusal extends Error {
  constructor(status, problem) {
    const silent = "The service does not answer. Check that it is running, and can be reached.";
    super(problem?.detail ?? (status ? `The service answered with status ${status}.` : silent));
    this.status = status;
    this.field = problem?.field;
    this.isPassing = [0, 401].includes(status) || status >= 500; // The request was not at fault.
  }
}

// What the page refuses by itself, as the service would.
export class Mistake extends Refusal {
  constructor(detail, field) {
    super(422, { detail, field });
  }
}

// The time limit is on the answer's start, since a large report takes long on a slow line.
export async function request(method, path, json) {
  const stop = new AbortController();
  const timer = setTimeout(() => stop.abort(), PATIENCE_MILLISECONDS);
  const content = json && {
    body: JSON.stringify(json),
    headers: { "Content-Type": "application/json" },
  };
  const response = await fetch(path, { method, signal: stop.signal, ...content }).catch(() => null);
  clearTimeout(timer);
  if (!response) throw new Refusal(0);
  if (!response.ok) throw new Refusal(response.status, await response.json().catch(() => null));
  return response;
}

export async function get(path) {
  const response = await request("GET", path);
  return response.json().catch(() => Promise.reject(new Refusal(0)));
}

// Resolves to the job, or to null if `signal` stopped it. Only XMLHttpRequest reports progress.
export function upload(path, body, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const sending = new XMLHttpRequest();
    sending.open("POST", path);
    sending.responseType = "json";
    sending.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
    sending.onerror = () => reject(new Refusal(0));
    sending.onabort = () => resolve(null);
    sending.onload = () => {
      if (sending.status === 202) resolve(sending.response);
      else reject(new Refusal(sending.status, sending.response));
    };
    signal.addEventListener("abort", () => sending.abort());
    sending.send(body);
  });
}
