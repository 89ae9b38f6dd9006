// Numbers and lists as the page spells them.

export const count = (number) => number.toLocaleString("en");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const duration = (ms) =>
  ms >= 999.5 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms && ms < 10 ? 1 : 0)} ms`;

export const listed = (words, type = "conjunction") => new Intl.ListFormat("en-GB", { type }).format(words);

export const dotted = (...facts) => facts.filter(Boolean).join(" · ");

const CACHE_OUTCOMES = { miss: "cache miss", hit: "cache hit", embedding: "embedding cache hit", kv: "KV cache hit" };

/** An entry of a reply's `media`, in words. */
export function mediaFacts(item) {
  return dotted(
    item.pages && counted(item.pages, "page"),
    item.omitted_pages && `${counted(item.omitted_pages, "page")} left out`,
    item.width && `${item.width}×${item.height}`,
    item.frames && counted(item.frames, "frame"),
    item.duration_s && `${item.duration_s.toFixed(1)} s`,
    counted(item.tokens, "token"),
    item.cache === "miss" && item.reused_tiles
      ? `${item.reused_tiles} of ${counted(item.tiles, "tile")} reused`
      : CACHE_OUTCOMES[item.cache],
    item.downsized && "downsized to fit",
  );
}
