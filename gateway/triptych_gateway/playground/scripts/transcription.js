// Streaming the transcript of a recording.

import { call, events } from "./api.js";
import { numberSetting } from "./settings.js";

const withoutWordTimes = new Set(); // The models that have refused them.

/** A transcript has no `media`, but its timings tell: the decoder heard sound that the encoder did not work on. */
function cacheOutcome({ encode_ms, prefill_ms }) {
  if (encode_ms) return "miss";
  return prefill_ms ? "hit" : undefined; // Silence reaches neither.
}

/** Asks for the times of words or, from a model that has none, of segments that are short enough to seek by. */
async function post(model, { text, attachments: [recording] }, signal) {
  const asksForWords = !withoutWordTimes.has(model.id);
  const body = new FormData();
  body.set("model", model.id);
  body.set("temperature", numberSetting("temperature") ?? 0);
  body.set("prompt", text);
  body.set("response_format", "verbose_json");
  if (asksForWords) body.set("timestamp_granularities[]", "word");
  else body.set("chunking_strategy", "auto");
  body.set("stream", "true");
  body.set("stream_continuous_usage_stats", "true");
  body.set("file", recording.file);
  try {
    return await call("v1/audio/transcriptions", { method: "POST", body, signal });
  } catch (error) {
    if (!asksForWords || error.param !== "timestamp_granularities") throw error;
    withoutWordTimes.add(model.id);
    return post(model, { text, attachments: [recording] }, signal);
  }
}

/** Yields `{text, spans, tokens, timings, media}` for each event of the transcript of a turn's one file. */
export async function* transcribe(model, turn, signal) {
  const [recording] = turn.attachments;
  const response = await post(model, turn, signal).catch((error) => {
    throw Object.assign(error, error.param === "file" && { attachment: recording });
  });
  recording.kind ??= "audio";
  for await (const { delta, words, segments, usage, timings } of events(response)) {
    const tokens = usage && { ...usage, ...usage.input_token_details };
    const media = timings && [{ name: recording.name, tokens: tokens.audio_tokens, cache: cacheOutcome(timings) }];
    const spans = (words ?? segments)?.map(({ word, text, start, end }) => ({ text: word ?? text.trim(), start, end }));
    yield { text: delta, spans, tokens, timings, media };
  }
}
