// Calls to the gateway. A failure is an Error that has the `param` and `code` of the server's error, if it sent one.

import { $ } from "./dom.js";

export const ROOT = new URL("..", import.meta.url);

export const failure = ({ message, param, code }) => Object.assign(new Error(message), { param, code });

export const apiKey = () => $("key").value.trim();

/** The response to a request that succeeds. `path` is relative to the page. */
export async function call(path, { headers, ...options } = {}) {
  const key = apiKey();
  if (/[^ -~]/.test(key))
    throw failure({ message: "The API key has a character that cannot be sent.", code: "invalid_api_key" });
  if (key) headers = { ...headers, Authorization: `Bearer ${key}` };
  const response = await fetch(new URL(path, ROOT), { headers, ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error is not JSON.
  throw failure(
    body?.error?.message ? body.error : { message: `The server answered ${response.status} ${response.statusText}` },
  );
}

/** Yields the JSON of each server-sent event, and throws unless the stream ends with [DONE]. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke off before the answer was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw failure(event.error);
      yield event;
    }
  }
}
