// Every call to the server. The API key lives here, in memory only.

import { write } from "./json.js";

export const root = new URL("..", import.meta.url);
let key = "";

/** What the server said against a request. `status` is 0 if there was none. */
export class Refusal extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** Gets "unauthorized" events. */
export const access = new EventTarget();

export const hasKey = () => key !== "";

export function useKey(given) {
  key = given.trim();
}

async function call(path, body, signal) {
  const headers = hasKey() ? { authorization: `Bearer ${key}` } : {};
  // The second shows that this page is the server's own, even where a proxy rewrites Host.
  const posted = { "content-type": "application/json", "x-playground": "1" };
  const request = body ? { method: "POST", body: write(body), headers: { ...headers, ...posted } } : { headers };
  const response = await reaching(fetch(new URL(path, root), { ...request, signal }), "can't be reached");
  if (response.ok) return response;
  if (response.status === 401) access.dispatchEvent(new Event("unauthorized"));
  const refusal = await response.json().catch(() => null); // a proxy answers in its own way
  throw new Refusal(refusal?.error ?? `the server answered with status ${response.status}`, response.status);
}

function reaching(promise, trouble) {
  return promise.catch((error) => {
    throw error.name === "AbortError" ? error : new Refusal(`the server ${trouble}`);
  });
}

export const get = async (path) => (await call(path)).json();

/** Rejects with a Refusal if /generate would refuse these parameters. */
export const check = async (parameters, signal) => (await call("playground/check", parameters, signal)).json();

export async function* events(path, body, signal) {
  const reader = (await call(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reaching(reader.read(), "broke off the answer");
    if (done) throw new Refusal("the server broke off the answer");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new Refusal(event.error);
      yield event;
      if (event.end) return;
    }
  }
}
