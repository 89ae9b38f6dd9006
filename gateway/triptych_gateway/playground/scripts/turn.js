// One question with its answer, and the element that shows them.

import { el } from "./dom.js";
import { counted } from "./format.js";
import { report } from "./report.js";
import { linkToRecording } from "./transcript.js";

const TICK_MS = 250;

export class Turn {
  #answerText = new Text();
  #reasoningText = new Text();
  #thinking = el(
    "details",
    { className: "thinking" },
    el("summary", {}, "Thinking"),
    el("div", { dir: "auto" }, this.#reasoningText),
  );
  #progress = el("span", {});
  #status = el("div", { className: "status" });
  #figures;
  #clock;
  #activity;

  /**
   * `ending` is undefined while the answer comes, and then "done", "cut", "stopped" or "failed".
   * `cost` gains the server's `tokens`, `timings` and `media` as they arrive.
   * `spans` are the words or longer parts of a transcript, with their times.
   */
  constructor({ text, attachments, modelName, transcribes, reasoning = "", answer = "", spans = [], cost = {} }) {
    Object.assign(this, { text, attachments, modelName, transcribes, reasoning, answer, spans, cost });
    this.#figures = el("div", { className: "files" });
    this.showFiles();
    this.#answerText.data = answer.trimStart();
    this.#reasoningText.data = reasoning;
    const words = text && el("p", { dir: "auto" }, text);
    this.element = el(
      "article",
      {},
      el("div", { className: "question", role: "group", ariaLabel: "Question" }, this.#figures, words),
      reasoning && this.#thinking,
      el("div", { className: "answer", role: "group", ariaLabel: "Answer", dir: "auto" }, this.#answerText),
      this.#status,
    );
  }

  /** Whether later questions are sent with this turn before them. */
  get isRemembered() {
    if (this.transcribes) return false;
    return this.ending === "stopped" ? Boolean(this.answer.trim()) : this.ending === "done" || this.ending === "cut";
  }

  /** What there is to say about how the answer ended, if anything. */
  get remark() {
    const isEmpty = !this.answer.trim();
    switch (this.ending) {
      case "cut":
        return isEmpty && this.reasoning
          ? "The model was still thinking at its token limit."
          : "The answer reached its token limit.";
      case "stopped":
        return `${isEmpty ? "Stopped before the answer began." : "Stopped."}${this.#consequence}`;
      case "failed":
        return `${isEmpty ? "There is no answer." : "The answer is incomplete."}${this.#consequence}`;
      default:
        if (!isEmpty) return "";
        return this.transcribes ? "No speech was found in this recording." : "The model gave an empty answer.";
    }
  }

  /** What follows from an answer's not being whole. */
  get #consequence() {
    return this.transcribes || this.isRemembered ? "" : " This turn is left out of the conversation.";
  }

  /** Draws the files, if what is known of them has changed. Drawing them again would stop one that is playing. */
  showFiles() {
    const state = JSON.stringify(this.attachments.map(({ kind, isLeftOut }) => [kind, isLeftOut]));
    if (this.#figures.dataset.state === state) return;
    this.#figures.dataset.state = state;
    this.#figures.replaceChildren(...this.attachments.map(figure));
  }

  /** Shows that an answer is awaited, and for how long it has been. */
  start() {
    const startedMs = performance.now();
    const elapsed = el("span", { className: "elapsed", role: "timer" });
    const tick = () => (elapsed.textContent = `${Math.floor((performance.now() - startedMs) / 1000)} s`);
    tick();
    this.#clock = setInterval(tick, TICK_MS);
    this.#progress.textContent = this.#activity ?? (this.transcribes ? "Transcribing…" : "Waiting for the model…");
    this.#status.replaceChildren(el("small", { className: "progress" }, this.#progress, " ", elapsed));
    this.element.ariaBusy = "true";
  }

  /** Says what is going on, in place of the count of tokens so far. */
  showActivity(text) {
    this.#progress.textContent = this.#activity = text;
  }

  /** Takes in one event of the answer's stream. */
  update({ reasoning = "", text = "", spans = this.spans, tokens = this.cost.tokens, timings, media }) {
    if (reasoning && !this.reasoning) this.#answerText.parentNode.before(this.#thinking);
    this.reasoning += reasoning;
    this.#reasoningText.appendData(reasoning);
    this.answer += text;
    this.#answerText.appendData(this.#answerText.length ? text : text.trimStart());
    this.spans = spans;
    this.cost = { tokens, timings, media };
    this.showFiles();
    if (!tokens || this.#activity) return;
    const activity = this.transcribes ? "Transcribing" : this.answer ? "Writing" : this.reasoning && "Thinking";
    this.#progress.textContent = activity
      ? `${activity}, ${counted(tokens.output_tokens, "token")} so far…`
      : `Waiting for the model to read ${counted(tokens.input_tokens, "token")}…`;
  }

  /** Shows how the answer ended, with the `error` as text and with the `actions`, which are buttons. */
  end(ending, error, actions) {
    clearInterval(this.#clock);
    Object.assign(this, { ending, error });
    this.element.ariaBusy = "false";
    this.#status.replaceChildren(
      ...[
        error && el("p", { className: "failure", role: "alert" }, error),
        this.remark && el("small", {}, this.remark),
        actions.length && el("div", { className: "buttons" }, ...actions),
      ].filter(Boolean),
    );
    if (this.spans.length && this.attachments.some((file) => !file.isLeftOut))
      linkToRecording(this.#answerText.parentNode, this.spans, this.#figures);
    if (this.cost.tokens) this.element.append(report(this.cost, this.modelName));
  }
}

function figure(attachment) {
  const view = attachment.isLeftOut ? el("small", { className: "no-preview" }, "Left out") : attachment.preview();
  const { name, pages } = attachment;
  const lines = [name, pages && `${/^\d+$/.test(pages) ? "page" : "pages"} ${pages}`].filter(Boolean);
  const caption = el("figcaption", { title: lines.join(", ") }, ...lines.map((text) => el("div", {}, text)));
  return el("figure", {}, view, caption);
}
