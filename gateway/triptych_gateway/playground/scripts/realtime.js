// A WebSocket to /v1/realtime.

import { apiKey, call, failure, ROOT } from "./api.js";

const KEY_PROTOCOL = "openai-insecure-api-key.";
const PROTOCOL_NAME = /^[\w!#$%&'*+.^`|~-]*$/;

export class RealtimeSocket {
  #socket;
  #events;
  #wasOpen = false;

  /** Starts to connect. `signal` closes it. */
  constructor(signal) {
    const key = apiKey();
    if (!PROTOCOL_NAME.test(key)) throw new Error("The API key has a character that a WebSocket cannot send.");
    const url = new URL("v1/realtime?intent=transcription", ROOT).href.replace(/^http/, "ws");
    this.#socket = new WebSocket(url, key ? ["realtime", KEY_PROTOCOL + key] : ["realtime"]);
    this.#socket.onopen = () => (this.#wasOpen = true);
    this.#events = new ReadableStream({
      start: (queue) => {
        this.#socket.onmessage = ({ data }) => queue.enqueue(JSON.parse(data));
        this.#socket.onclose = () => queue.close();
        signal.addEventListener("abort", () => {
          this.close();
          queue.error(signal.reason);
        });
      },
    }).getReader();
  }

  send(type, fields) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  /** The server's next event. It throws for an `error` event, and if the socket has closed. */
  async next() {
    const { value: event, done } = await this.#events.read();
    if (done && this.#wasOpen) throw new Error("The connection broke off before the transcript was complete.");
    if (done) {
      await call("v1/models"); // A browser does not say why a handshake failed, but this may fail for the same reason.
      throw new Error("The server refused the WebSocket. A proxy may not pass it on.");
    }
    if (event.type === "error") throw failure(event.error);
    return event;
  }

  close() {
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
  }
}
