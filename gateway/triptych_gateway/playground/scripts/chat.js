// Conversations as chat bodies: counting one, and streaming its answer.

import { call, events } from "./api.js";
import { detail, numberSetting } from "./settings.js";

const PART_PARAM = /^messages\[(\d+)\]\.content\[(\d+)\]/;
const HEADERS = { "Content-Type": "application/json" };

const sentFiles = (turn) => turn.attachments.filter((attachment) => !attachment.isLeftOut);

/** Marks an error as being about a file of `turns`, whose last is the question. */
function blame(error, attachment, turns) {
  return Object.assign(error, { attachment, isEarlier: !turns.at(-1).attachments.includes(attachment) });
}

/** The file that an error's `param` points to, if any. Each turn is two messages, and its files come first. */
function fileAt(param, turns) {
  const [, message, part] = PART_PARAM.exec(param) ?? [];
  const turn = turns[message / 2];
  return turn && sentFiles(turn)[part];
}

function mediaPart({ dataUrl, name, pages }, kind) {
  if (kind === "document")
    return { type: "file", file: { file_data: dataUrl, filename: name, detail: detail(), pages: pages || undefined } };
  const type = `${kind}_url`;
  return { type, [type]: { url: dataUrl, detail: kind === "audio" ? undefined : detail() } };
}

/** The messages of `turns`, whose files have been read. `kindOf` gives the kind to send each as. */
function messagesOf(turns, kindOf) {
  const messages = turns.flatMap((turn) => {
    const content = sentFiles(turn).map((file) => mediaPart(file, kindOf(file)));
    if (turn.text || !content.length) content.push({ type: "text", text: turn.text });
    return [
      { role: "user", content },
      { role: "assistant", content: turn.answer, reasoning: turn.reasoning || undefined },
    ];
  });
  return messages.slice(0, -1);
}

/** Posts `turns` as a chat body. A file that does not decode as one kind is offered as the next that it might be. */
async function post(path, model, turns, fields, signal) {
  const files = turns.flatMap(sentFiles);
  for (const file of files) await file.read().catch((error) => Promise.reject(blame(error, file, turns)));
  const untried = new Map(files.map((file) => [file, file.kindsToTry(model.modalities)]));
  const firstRefusals = new Map();
  for (;;) {
    const messages = messagesOf(turns, (file) => untried.get(file)[0]);
    const body = JSON.stringify({
      model: model.id,
      messages,
      max_mm_tokens: numberSetting("max_mm_tokens"),
      ...fields,
    });
    try {
      const response = await call(path, { method: "POST", headers: HEADERS, body, signal });
      for (const file of files) file.kind ??= untried.get(file)[0];
      return response;
    } catch (error) {
      const file = fileAt(error.param, turns);
      if (!file) throw error;
      if (error.code !== "invalid_media") throw blame(error, file, turns);
      if (!firstRefusals.has(file)) firstRefusals.set(file, error);
      untried.get(file).shift();
      if (!untried.get(file).length) throw blame(firstRefusals.get(file), file, turns);
    }
  }
}

/** What each file of `turns` would cost, as a Map from the attachment to its entry in /tokenize's `media`. */
export async function countMedia(model, turns, signal) {
  const files = turns.flatMap(sentFiles);
  const { media } = await (await post("tokenize", model, turns, {}, signal)).json();
  // A document whose name does not say so has passed as an image, which is only its first page.
  const misread = files.filter((file, i) => file.kind === "image" && media[i].omitted_pages);
  for (const file of misread) file.kind = "document";
  if (misread.length) return countMedia(model, turns, signal);
  return new Map(files.map((file, i) => [file, media[i]]));
}

/** Yields `{reasoning, text, tokens, timings, media, isCut}` for each chunk of the answer to the last of `turns`. */
export async function* chat(model, turns, signal) {
  const fields = {
    max_tokens: numberSetting("max_tokens"),
    temperature: numberSetting("temperature"),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  const names = turns.flatMap(sentFiles).map((file) => file.name);
  const response = await post("v1/chat/completions", model, turns, fields, signal);
  for await (const {
    choices: [choice],
    usage,
    timings,
    media,
  } of events(response)) {
    yield {
      reasoning: choice?.delta.reasoning ?? "",
      text: choice?.delta.content ?? "",
      tokens: usage && {
        ...usage.prompt_tokens_details,
        input_tokens: usage.prompt_tokens,
        output_tokens: usage.completion_tokens,
      },
      timings,
      media: media?.map((item, i) => ({ ...item, name: names[i] })),
      isCut: choice?.finish_reason === "length",
    };
  }
}
