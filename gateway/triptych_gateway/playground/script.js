const $ = (id) => document.getElementById(id);

const EXTENSIONS = { // For files whose type the browser does not know.
  image: /\.(avif|hei[cf]|tiff?|jp2|j2k|p[bgnp]m)$/i,
  audio: /\.(aac|aiff?|amr|flac|m4a|mp3|mpga|og[ag]|opus|wav|wma)$/i,
  video: /\.(avi|flv|m4v|mkv|mov|mp4|mpe?g|webm)$/i,
};
const KINDS = Object.keys(EXTENSIONS);
const STAGES = ["fetch", "preprocess", "encode", "queue", "prefill", "decode"];
const CACHE = { miss: "cache miss", embedding: "embedding cache hit", kv: "KV cache hit" };

let models = [];
let modelsLoading = Promise.resolve();
let attached = []; // Each is {file, kind, url}.
let conversation = []; // Finished chat turns, each {text, items, answer}.
let running = null; // The AbortController of the request in flight.

/** Strings among the children become text nodes, so nothing is ever parsed as HTML. */
function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

// Requests

async function call(path, { headers, ...options } = {}) {
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("The API key has a character that cannot be sent.");
  if (key) headers = { ...headers, Authorization: `Bearer ${key}` };
  // Relative to the page, whether or not its path prefix ends with a slash.
  const url = location.origin + location.pathname.replace(/\/?$/, "/") + path;
  const response = await fetch(url, { headers, ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status} ${response.statusText}`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** Yields the JSON of each server-sent event, and throws unless the stream ends with [DONE]. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke off before the answer was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function messagesOf({ text, items, answer }) {
  const detail = $("composer").elements.detail.value;
  const content = [];
  for (const item of items) {
    const type = `${item.kind}_url`;
    item.data ??= await dataUrl(item.file);
    content.push({ type, [type]: item.kind === "audio" ? { url: item.data } : { url: item.data, detail } });
  }
  if (text) content.push({ type: "text", text });
  return [{ role: "user", content }, ...(answer === undefined ? [] : [{ role: "assistant", content: answer }])];
}

const numberIn = (id) => ($(id).value === "" ? undefined : $(id).valueAsNumber);

// `chat` and `transcribe` pass each piece of the answer to `write`, and return what `report` shows.

async function chat(turn, write, signal) {
  const turns = [...conversation, turn];
  const body = JSON.stringify({
    model: $("model").value || undefined,
    messages: (await Promise.all(turns.map(messagesOf))).flat(),
    max_tokens: numberIn("max-tokens"),
    temperature: numberIn("temperature"),
    stream: true,
    stream_options: { include_usage: true },
  });
  const headers = { "Content-Type": "application/json" };
  let last, reason;
  for await (last of events(await call("v1/chat/completions", { method: "POST", headers, body, signal }))) {
    write(last.choices[0]?.delta.content ?? "");
    reason ??= last.choices[0]?.finish_reason;
  }
  const { usage, timings, media } = last;
  const names = turns.flatMap((each) => each.items.map((item) => item.file.name));
  return {
    tokens: { ...usage.prompt_tokens_details, input_tokens: usage.prompt_tokens, output_tokens: usage.completion_tokens },
    timings,
    media: media.map((item, i) => ({ ...item, name: names[i] })),
    cut: reason === "length",
  };
}

async function transcribe(turn, write, signal) {
  const body = new FormData();
  body.set("model", $("model").value);
  body.set("temperature", numberIn("temperature") ?? 0);
  body.set("prompt", turn.text);
  body.set("stream", "true");
  body.set("file", turn.items[0].file);
  let last;
  for await (last of events(await call("v1/audio/transcriptions", { method: "POST", body, signal }))) {
    write(last.delta ?? "");
  }
  const tokens = { ...last.usage, ...last.usage.input_token_details };
  return { tokens, timings: last.timings, media: [{ name: turn.items[0].file.name, tokens: tokens.audio_tokens }] };
}

// What an answer cost

const count = (number) => number.toLocaleString("en");
const duration = (ms) => (ms >= 999.5 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms && ms < 10 ? 1 : 0)} ms`);

/** `parts` are [name, value] pairs that share the bar; `extras` are only in the legend. */
function chart(title, summary, format, parts, extras, note) {
  const sum = parts.reduce((total, [, value]) => total + value, 0);
  const bar = el("div", { className: "bar", ariaHidden: "true" });
  for (const [name, value] of parts.filter(([, each]) => each > 0)) {
    const segment = bar.appendChild(el("span", { className: name, title: `${name}: ${format(value)}` }));
    segment.style.flexGrow = (100 * value) / sum;
  }
  const entry = ([name, value]) => el("li", { className: value ? name : `${name} zero` }, `${name} `, el("b", {}, format(value)));
  const legend = el("ul", { className: "legend" }, ...[...parts, ...extras].map(entry));
  const heading = el("h2", {}, `${title} `, el("span", {}, summary));
  return el("section", { className: title.toLowerCase() }, heading, bar, legend, note && el("small", {}, note));
}

function tokensChart(tokens) {
  const part = (name) => [name, tokens[`${name}_tokens`] ?? 0];
  const summary = `${count(tokens.input_tokens)} in · ${count(tokens.output_tokens)} out`;
  const note = "Cached tokens are part of the input, not extra.";
  return chart("Tokens", summary, count, ["text", ...KINDS, "output"].map(part), [part("cached")], note);
}

function timingsChart(timings) {
  const parts = STAGES.map((name) => [name, timings[`${name}_ms`] ?? 0]);
  const rest = parts.reduce((left, [, ms]) => left - ms, timings.total_ms);
  const summary = `first token ${duration(timings.first_token_ms)} · total ${duration(timings.total_ms)}`;
  if (rest < 0) return chart("Timings", summary, duration, parts, [], `Stages overlap: their sum is ${duration(-rest)} over the total.`);
  return chart("Timings", summary, duration, [...parts, ["other", rest]], [], "Other is the total less the stages, which may overlap.");
}

function mediaLine(item) {
  const facts = [
    item.width && `${item.width}×${item.height}`,
    item.frames && `${count(item.frames)} frames`,
    item.duration_s && `${item.duration_s.toFixed(1)} s`,
    `${count(item.tokens)} tokens`,
    CACHE[item.cache],
    item.downsized && "downsized to fit the budget",
  ];
  return el("li", {}, el("b", {}, item.name), ` · ${facts.filter(Boolean).join(" · ")}`);
}

function report({ tokens, timings, media }) {
  const list = media.length && el("ul", { className: "media", ariaLabel: "Media" }, ...media.map(mediaLine));
  return el("div", { className: "report", ariaLive: "off" }, tokensChart(tokens), timingsChart(timings), list);
}

// Attachments

function preview({ file, kind, url }) {
  const view = kind === "image"
    ? el("img", { src: url, alt: file.name })
    : el(kind, { src: url, controls: true, preload: "metadata", ariaLabel: file.name });
  // The server reads more formats than browsers do.
  view.onerror = () => view.replaceWith(el("small", { className: "no-preview" }, "No preview"));
  return el("figure", {}, view, el("figcaption", { title: file.name }, file.name));
}

function setAttached(items) {
  attached = items;
  $("attachments").replaceChildren(...items.map((item) => {
    const figure = preview(item);
    const onclick = () => {
      URL.revokeObjectURL(item.url);
      setAttached(attached.filter((other) => other !== item));
      $("prompt").focus();
    };
    figure.append(el("button", { type: "button", ariaLabel: `Remove ${item.file.name}`, onclick }, "×"));
    return figure;
  }));
}

function attach(files) {
  const items = [], refused = [];
  for (const file of files) {
    const kind = KINDS.find((each) => file.type.startsWith(`${each}/`)) ?? KINDS.find((each) => EXTENSIONS[each].test(file.name));
    if (kind) items.push({ file, kind, url: URL.createObjectURL(file) });
    else refused.push(file.name);
  }
  setAttached([...attached, ...items]);
  $("error").textContent = refused.length ? `Not an image, audio or video: ${refused.join(", ")}` : "";
  $("prompt").focus();
}

// Models and settings

const chosenModel = () => models.find((model) => model.id === $("model").value) ?? {};

function showModel() {
  const { transcribes, modalities, max_model_len: context } = chosenModel();
  const facts = [modalities && `Takes ${["text", ...modalities].join(", ")}.`, context && `Context of ${count(context)} tokens.`];
  $("takes").textContent = transcribes ? "Transcribes one recording at a time." : facts.filter(Boolean).join(" ");
  $("prompt").placeholder = transcribes ? "Attach a recording. Text here hints at its spelling." : "Ask something, or drop or paste a file";
  $("detail").disabled = $("max-tokens").disabled = Boolean(transcribes);
}

async function loadModels() {
  try {
    models = (await (await call("v1/models")).json()).data;
    const before = $("model").value;
    const short = (id) => id.split("/").findLast(Boolean);
    const label = (id) => (models.some((other) => other.id !== id && short(other.id) === short(id)) ? id : short(id));
    $("model").replaceChildren(...models.map(({ id }) => new Option(label(id), id, false, id === before)));
    $("error").textContent = "";
  } catch (error) {
    showError(error);
  }
  showModel();
}

/** One after another, so that a late refusal of an old key cannot follow the answer to a new one. */
const refreshModels = () => (modelsLoading = modelsLoading.then(loadModels));

function reveal(input) {
  $("settings").open = true;
  input.focus();
}

function showError({ message, status }) {
  $("error").textContent = status === 401 ? `Enter this server's API key. ${message}` : message;
  if (status === 401) reveal($("key"));
}

// The conversation

/** Makes a change, and keeps the end in view unless the reader has scrolled away from it. */
function following(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function setRunning(controller) {
  const refocus = [$("send"), $("stop")].includes(document.activeElement);
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  if (refocus) $("prompt").focus();
}

async function ask(signal) {
  const { transcribes } = chosenModel();
  const turn = { text: $("prompt").value.trim(), items: attached };
  if (transcribes && (attached.length !== 1 || attached[0].kind === "image")) {
    return showError({ message: "This model transcribes: attach exactly one recording." });
  }
  const files = el("div", { className: "files" }, ...turn.items.map(preview));
  const question = el("div", { className: "question" }, files, turn.text && el("p", { dir: "auto" }, turn.text));
  const answer = new Text();
  const article = el("article", { ariaBusy: "true" }, question, el("p", { className: "answer", dir: "auto" }, answer));
  const add = (node) => following(() => article.append(node));
  let written = "";
  const write = (piece) => {
    written += piece;
    following(() => answer.appendData(answer.length ? piece : piece.trimStart()));
  };
  const remember = () => transcribes || conversation.push({ ...turn, answer: written });
  $("error").textContent = $("prompt").value = "";
  setAttached([]);
  $("turns").append(article);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  try {
    const cost = await (transcribes ? transcribe : chat)(turn, write, signal);
    if (cost.cut) add(el("small", {}, "The answer reached its token limit."));
    add(report(cost));
    remember();
  } catch (error) {
    if (!article.isConnected) return; // The conversation was cleared.
    if (signal.aborted && answer.length) {
      add(el("small", {}, "Stopped."));
      return remember();
    }
    if (answer.length) add(el("small", {}, "This answer is incomplete, and is left out of the conversation."));
    else article.remove();
    following(() => { // The draft comes back, ahead of anything entered since.
      $("prompt").value = [turn.text, $("prompt").value].filter(Boolean).join("\n");
      setAttached([...turn.items, ...attached]);
      if (!signal.aborted) showError(error);
    });
  } finally {
    article.ariaBusy = "false";
  }
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (running || !($("prompt").value.trim() || attached.length)) return;
  const invalid = $("settings").querySelector("input:invalid");
  if (invalid) {
    reveal(invalid);
    return invalid.reportValidity();
  }
  setRunning(new AbortController());
  await (models.length ? modelsLoading : refreshModels());
  if (!running.signal.aborted) await ask(running.signal);
  setRunning(null);
};
$("prompt").onkeydown = (event) => {
  const composing = event.isComposing || event.keyCode === 229; // Safari ends composition before this event.
  if (event.key !== "Enter" || event.shiftKey || composing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  for (const { src } of $("turns").querySelectorAll("[src]")) {
    if (!attached.some((item) => item.url === src)) URL.revokeObjectURL(src);
  }
  conversation = [];
  $("turns").replaceChildren();
  $("error").textContent = "";
  $("prompt").focus();
};
$("model").onchange = showModel;
$("key").onchange = refreshModels;
$("attach").onclick = () => $("picker").click();
$("picker").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length) return;
  // Office programs copy text together with a picture of it.
  if (types.includes("text/plain") && types.includes("text/rtf")) return;
  event.preventDefault();
  attach(files);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") attach(event.dataTransfer.files);
  });
}

$("settings").open = !matchMedia("(max-width: 720px)").matches;
showModel();
refreshModels();
