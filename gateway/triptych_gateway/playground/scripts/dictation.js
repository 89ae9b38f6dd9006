// Transcribing the microphone while it is spoken into.

import { Attachment } from "./attachment.js";
import { Microphone } from "./microphone.js";
import { RealtimeSocket } from "./realtime.js";

const TRANSCRIPTION = "conversation.item.input_audio_transcription";
const NOTHING_TO_COMMIT = "input_audio_buffer_commit_empty";
const FILE_NAME = "microphone.wav";
const GAP = "[…]"; // Stands for what could not be transcribed.

const base64 = (samples) => btoa(String.fromCharCode(...new Uint8Array(samples.buffer)));

export class Dictation {
  #microphone;
  #socket;
  #items = new Map(); // From the id of each turn of speech, in order, to `{text, start, end, isDone}`.
  #tokens = { input_tokens: 0, output_tokens: 0, audio_tokens: 0, text_tokens: 0 };
  #isLastCommitted = false;
  #itemError;

  /** Opens the microphone and a session. What is said in the meantime is not lost. */
  static async start(model, prompt, signal) {
    const microphone = await Microphone.open(signal);
    let socket;
    try {
      signal.throwIfAborted();
      socket = new RealtimeSocket(signal);
      await socket.next(); // session.created
      const format = { type: "audio/pcm", rate: microphone.rateHz };
      const input = { format, transcription: { model: model.id, prompt } };
      socket.send("session.update", { session: { type: "transcription", audio: { input } } });
      await socket.next(); // session.updated
      return new Dictation(microphone, socket);
    } catch (error) {
      microphone.close();
      socket?.close();
      throw error;
    }
  }

  constructor(microphone, socket) {
    this.#microphone = microphone;
    this.#socket = socket;
  }

  get isListening() {
    return this.#microphone.isOpen;
  }

  /** Releases the microphone. The text of what it has heard still comes. */
  stopListening() {
    this.#microphone.close();
  }

  /**
   * Yields `{text, spans, tokens, media}` as the transcript grows. However that ends, the turn gets the recording.
   * `onClose` is called once the microphone is closed.
   */
  async *transcribe(turn, onClose) {
    this.#sendAudio().then(onClose);
    try {
      while (!this.#isLastCommitted || [...this.#items.values()].some((item) => !item.isDone)) {
        await this.#hearServer();
        const spans = this.#spans();
        const text = spans.map((span) => span.text).join(" ");
        yield { text: text.slice(turn.answer.length), spans, tokens: this.#tokens.input_tokens ? this.#tokens : null };
      }
      const { durationS } = this.#microphone;
      yield { media: [{ name: FILE_NAME, duration_s: durationS, tokens: this.#tokens.audio_tokens }] };
      if (this.#itemError) throw new Error(`Some of the speech was not transcribed. ${this.#itemError.message}`);
    } finally {
      this.#microphone.close();
      this.#socket.close();
      turn.attachments = [new Attachment(this.#microphone.file(FILE_NAME))];
    }
  }

  async #sendAudio() {
    const reader = this.#microphone.chunks.getReader();
    for (let chunk; (chunk = (await reader.read()).value); ) {
      this.#socket.send("input_audio_buffer.append", { audio: base64(chunk) });
    }
    this.#socket.send("input_audio_buffer.commit");
  }

  async #hearServer() {
    const event = await this.#socket.next().catch((error) => {
      if (error.code !== NOTHING_TO_COMMIT) throw error;
      this.#isLastCommitted = true;
    });
    if (!event?.item_id) return;
    if (!this.#items.has(event.item_id)) {
      const start = event.audio_start_ms / 1000 || ([...this.#items.values()].at(-1)?.end ?? 0);
      this.#items.set(event.item_id, { text: "", start });
    }
    const item = this.#items.get(event.item_id);
    switch (event.type) {
      case "input_audio_buffer.speech_stopped":
        item.end = event.audio_end_ms / 1000;
        break;
      case "input_audio_buffer.committed":
        this.#isLastCommitted ||= item.end === undefined; // The server found no end to it, so the commit was ours.
        item.end ??= this.#microphone.durationS;
        break;
      case `${TRANSCRIPTION}.delta`:
        item.text += event.delta;
        break;
      case `${TRANSCRIPTION}.completed`: {
        Object.assign(item, { text: event.transcript, isDone: true });
        const counts = { ...event.usage, ...event.usage.input_token_details };
        for (const name in this.#tokens) this.#tokens[name] += counts[name];
        break;
      }
      case `${TRANSCRIPTION}.failed`:
        Object.assign(item, { text: `${item.text.trim()} ${GAP}`, isDone: true });
        this.#itemError = event.error;
    }
  }

  /** The turns of speech that have text, up to the first that may gain more. So their text grows only at its end. */
  #spans() {
    const items = [...this.#items.values()];
    const numShown = items.findIndex((item) => !item.isDone) + 1 || items.length;
    const spans = items.slice(0, numShown).map(({ text, start, end }) => ({ text: text.trim(), start, end }));
    return spans.filter((span) => span.text);
  }
}
