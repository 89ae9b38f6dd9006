"""`triptych chat`: a streaming client that ends with usage and timings."""

import argparse
import base64
import functools
import http.client
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from triptych_cli import flags
from triptych_cli.rest import ServerSettings, without_controls
from triptych_common.errors import StartupError
from triptych_common.settings import one_of, setting, whole

_STAGES = ("fetch", "preprocess", "queue", "encode", "prefill", "decode")
_BAR_WIDTH = 40
_KINDS = {"image": "an image", "audio": "audio", "video": "video", "file": "a document, PDF or TIFF"}


class _Attachment(NamedTuple):
    kind: str
    source: str
    pages: str | None = None


class _ChoosePages(argparse.Action):
    """Gives the last --file its pages."""

    def __call__(self, parser: argparse.ArgumentParser, arguments: argparse.Namespace, pages: Any, *_: Any) -> None:
        if not arguments.media or arguments.media[-1].kind != "file" or arguments.media[-1].pages is not None:
            parser.error("each --pages must follow its own --file")
        arguments.media[-1] = arguments.media[-1]._replace(pages=pages)


@dataclass(frozen=True, kw_only=True)
class ChatSettings(ServerSettings):
    """The flags of `triptych chat`, apart from the prompt and its attachments."""

    served_model_name: str | None = setting(None, str, "NAME", "The model to ask. Default: the one served.")
    detail: str = setting("auto", one_of("auto", "low", "high"), "DETAIL", "auto, low or high, for all but audio.")
    max_tokens: int | None = setting(None, whole(1), "N", "Most tokens in the answer.")
    temperature: float = setting(0.0, float, "T", "Default: 0, which is greedy.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT")
    for kind, what in _KINDS.items():
        parser.add_argument(
            f"--{kind}", dest="media", action="append", default=[], metavar="FILE",
            type=functools.partial(_Attachment, kind), help=f"A file or URL of {what}. May be repeated.",
        )  # fmt: skip
    parser.add_argument("--pages", action=_ChoosePages, help="Those of the --file before it, such as 1-3,7.")
    flags.add_flags(parser, flags.fields_of(ChatSettings))


def run(arguments: argparse.Namespace) -> None:
    settings = flags.build(ChatSettings, flags.read_launch(arguments).texts)
    media = [_media_part(attachment, settings.detail) for attachment in arguments.media]
    body = {
        "model": settings.served_model_name,
        "messages": [{"role": "user", "content": [*media, {"type": "text", "text": arguments.prompt}]}],
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started = False
    is_thinking = False
    for chunk in _chunks(settings, body):
        if thinking := _delta_text(chunk, "reasoning"):  # Beside the answer, which alone goes down a pipe.
            print(thinking if is_thinking else f"Thinking: {thinking}", end="", file=sys.stderr, flush=True)
            is_thinking = True
        text = _delta_text(chunk, "content")
        text = text if started else text.lstrip()
        if text and is_thinking and not started:
            print("\n", file=sys.stderr, flush=True)
        started = started or bool(text)
        print(text, end="", flush=True)
        if chunk.get("usage"):
            print(flush=True)
            print(_summary(chunk), file=sys.stderr)


def _delta_text(chunk: dict[str, Any], field: str) -> str:
    return without_controls("".join(choice["delta"].get(field) or "" for choice in chunk["choices"]))


def _media_part(attachment: _Attachment, detail: str) -> dict[str, Any]:
    """A content part for a URL or a local file. A file is sent as a data URL."""
    kind, source, pages = attachment
    if not source.startswith(("http://", "https://", "data:")):
        try:
            source = "data:;base64," + base64.b64encode(Path(source).expanduser().read_bytes()).decode()
        except OSError as error:
            raise StartupError(f"cannot read {source}: {error.strerror}") from None
    if kind == "file":
        return {"type": "file", "file": {"file_data": source, "detail": detail, "pages": pages}}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": source, "detail": detail}}


def _chunks(settings: ChatSettings, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Posts the request and yields each chunk of the stream. Any failure is a StartupError."""
    url = f"{settings.url}/v1/chat/completions"
    headers = {"Content-Type": "application/json", **settings.headers}
    try:
        local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))
        with opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    if "error" in (chunk := json.loads(line[6:])):
                        raise StartupError(chunk["error"]["message"])
                    yield chunk
    except urllib.error.HTTPError as refusal:
        try:
            raise StartupError(json.load(refusal)["error"]["message"]) from None
        except (ValueError, KeyError, TypeError):
            raise StartupError(f"{url} answered with HTTP {refusal.code}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise settings.no_answer(str(getattr(error, "reason", error))) from None
    raise StartupError("the answer broke off")


def _summary(chunk: dict[str, Any]) -> str:
    """The last chunk's usage, media and timings as text, with a bar for each stage."""
    usage = chunk["usage"]
    timings = chunk["timings"]
    details = usage["prompt_tokens_details"]
    kinds = [
        f"{details[f'{kind}_tokens']} {kind}"
        for kind in ("text", "image", "audio", "video", "cached")
        if details[f"{kind}_tokens"]
    ]
    lines = [f"\n{usage['prompt_tokens']} tokens in ({', '.join(kinds)}), {usage['completion_tokens']} out"]
    if thought := usage.get("completion_tokens_details", {}).get("reasoning_tokens"):
        lines[0] += f" ({thought} thinking)"
    lines += map(_media_line, chunk["media"])
    lines.append(f"{timings['total_ms']:.0f} ms, first token after {timings['first_token_ms']:.0f}")
    for stage in _STAGES:
        share = timings[f"{stage}_ms"] / max(timings["total_ms"], 1e-3)
        lines.append(f"  {stage:11}{timings[f'{stage}_ms']:7.0f} {'#' * round(_BAR_WIDTH * share)}".rstrip())
    return "\n".join(lines)


def _media_line(item: dict[str, Any]) -> str:
    extent = f"{item['width']}x{item['height']}" if "width" in item else f"{item['duration_s']:.1f} s"
    if pages := item.get("pages"):
        extent = f"1 page, {extent}" if pages == 1 else f"{pages} pages, the first {extent}"
    facts = [f"{item['tokens']} tokens"]
    if item["downsized"]:
        facts.append("downsized")
    facts.append(f"cache {item['cache']}")
    if item["cache"] == "miss" and item.get("reused_tiles"):
        facts.append(f"{item['reused_tiles']} of {item['tiles']} tiles reused")
    if omitted := item.get("omitted_pages"):
        hint = " (--file sends them all)" if item["type"] == "image" else ""
        facts.append(f"{omitted} page{'s' if omitted > 1 else ''} left out{hint}")
    return f"  {item['type']} of {extent}: {', '.join(facts)}"
