// What an answer cost: its tokens, its timings and its media, as the server reported them.

import { el } from "./dom.js";
import { count, dotted, duration, mediaFacts } from "./format.js";

const TOKEN_KINDS = ["text", "image", "audio", "video", "output"];
const STAGES = ["fetch", "preprocess", "encode", "queue", "prefill", "decode"];
const HAS_ROOM = matchMedia("(min-width: 721px) and (min-height: 600px)");

/** `parts` are [name, value] pairs that share the bar; `extras` are only in the legend. */
function chart({ title, summary, format, parts, extras = [], note }) {
  const sum = parts.reduce((total, [, value]) => total + value, 0);
  const bar = el("div", { className: "bar", ariaHidden: "true" });
  for (const [name, value] of parts.filter(([, each]) => each > 0)) {
    const segment = bar.appendChild(el("span", { className: name, title: `${name}: ${format(value)}` }));
    segment.style.flexGrow = (100 * value) / sum;
  }
  const entry = ([name, value]) =>
    el("li", { className: value ? name : `${name} zero` }, `${name} `, el("b", {}, format(value)));
  const legend = el("ul", { className: "legend" }, ...[...parts, ...extras].map(entry));
  const heading = el("h2", {}, `${title} `, el("span", {}, summary));
  return el("section", { className: title.toLowerCase() }, heading, bar, legend, el("small", {}, note));
}

function tokensChart(tokens, isWhole) {
  const part = (name) => [name, tokens[`${name}_tokens`] ?? 0];
  return chart({
    title: "Tokens",
    summary: `${count(tokens.input_tokens + tokens.output_tokens)} in all`,
    format: count,
    parts: TOKEN_KINDS.map(part),
    extras: "cached_tokens" in tokens ? [part("cached")] : [],
    note: isWhole
      ? "cached_tokens" in tokens && "Cached tokens are part of the input, not extra."
      : "The server's count when the last text came. It may have generated a few more tokens before it stopped.",
  });
}

function timingsChart(timings) {
  const parts = STAGES.map((name) => [name, timings[`${name}_ms`] ?? 0]);
  const restMs = parts.reduce((left, [, ms]) => left - ms, timings.total_ms);
  return chart({
    title: "Timings",
    summary: `first token ${duration(timings.first_token_ms)}`,
    format: duration,
    parts: restMs < 0 ? parts : [...parts, ["other", restMs]],
    note:
      restMs < 0
        ? `Stages overlap: their sum is ${duration(-restMs)} over the total.`
        : "Other is the total less the stages, which may overlap.",
  });
}

/** The report, folded to one line on a small screen. An answer that was broken off has only `tokens`. */
export function report({ tokens, timings, media = [] }, modelName) {
  const isWhole = Boolean(timings || media.length);
  const totals = dotted(
    `${count(tokens.input_tokens)} in`,
    `${isWhole ? "" : "at least "}${count(tokens.output_tokens)} out`,
    timings && duration(timings.total_ms),
  );
  const summary = el("summary", {}, el("b", {}, totals), " ", el("span", {}, modelName));
  const mediaLine = (item) => el("li", {}, el("b", {}, item.name), ` · ${mediaFacts(item)}`);
  const body = el(
    "div",
    {},
    tokensChart(tokens, isWhole),
    timings && timingsChart(timings),
    media.length && el("ul", { className: "media", ariaLabel: "Media" }, ...media.map(mediaLine)),
  );
  return el("details", { className: "report", open: HAS_ROOM.matches && isWhole }, summary, body);
}
