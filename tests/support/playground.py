"""The playground in a browser, and what a user does on it."""

import asyncio
import contextlib
import os
from collections import Counter

from playwright.async_api import expect

from support.pictures import noise
from support.recordings import sound, wav
from support.rest import CHAT, running_gateway
from triptych_gateway.openai.chat.reply import ChatReply
from triptych_llm.engine import async_engine

TOKENIZE = "/tokenize"
TRANSCRIBE = "/v1/audio/transcriptions"
MARKUP = "<img src=x onerror=alert(1)><b>bold"

_files_by_test = Counter()


def _new_seed():
    """One for each file of each test. Earlier tests do not change it, since it decides what a tiny model answers."""
    test = os.environ["PYTEST_CURRENT_TEST"]
    _files_by_test[test] += 1
    return [_files_by_test[test], *test.encode()]


def file(name, data, mime_type):
    return {"name": name, "mimeType": mime_type, "buffer": data}


def picture(name="picture.png", width=90, height=60):
    """One that no cache holds yet."""
    return file(name, noise(_new_seed(), width, height), "image/png")


def recording(name="speech.wav"):
    return file(name, wav(sound(_new_seed(), 1)), "audio/wav")


@contextlib.asynccontextmanager
async def opened(browser, url, **options):
    """A page, which fails if it throws, breaks its own policy or asks for anything outside `url`."""
    faults = []
    async with await browser.new_page(**options) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith((url, "blob:")) or faults.append(sent.url))
        await page.goto(url)
        yield page
    assert not faults


async def answer_briefly(page):
    """Makes the answers greedy and short, once the models have been listed."""
    await expect(page.locator("#takes")).not_to_be_empty()
    await page.get_by_label("Temperature").fill("0")
    if await page.get_by_label("Max tokens").is_enabled():
        await page.get_by_label("Max tokens").fill("6")


@contextlib.asynccontextmanager
async def playground(browser, *llms, **settings):
    """The page of a new gateway in front of these LLM services."""
    async with (
        running_gateway(*(llm.address for llm in llms), **settings) as http,
        opened(browser, str(http.base_url)) as page,
    ):
        await answer_briefly(page)
        yield page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def message(page):
    return page.get_by_label("Message")


async def attach(page, *files):
    await page.locator("#picker").set_input_files(files)


async def send(page, text, route=CHAT):
    """Sends a message, and returns its request."""
    await message(page).fill(text)
    async with page.expect_request(f"**{route}") as sent:
        await page.keyboard.press("Enter")
    return await sent.value


async def ask(page, text, route=CHAT):
    """The same, once the answer has ended."""
    request = await send(page, text, route)
    await expect(button(page, "Send")).to_be_enabled()
    return request


def requests_to(page, route):
    """A list that gains each request to the route."""
    seen = []
    page.on("request", lambda sent: sent.url.endswith(route) and seen.append(sent))
    return seen


async def replayed(page, request, **fields):
    """The JSON that the server gives any other client for the same body."""
    unstreamed = request.post_data_json | {"stream": False, "stream_options": None} | fields
    return await (await page.request.post(request.url, data=unstreamed)).json()


async def legend(page, chart):
    """The entries of the last report's "tokens" or "timings", by name."""
    entries = await page.locator(f"article:last-child .{chart} li").all_text_contents()
    return dict(entry.split(" ", 1) for entry in entries)


class Stall:
    """Holds the next streamed answer after the gateway has sent `chunks` of it. The first chunk has no text.

    However far the engine gets ahead of its reader, tokens come one at a time.
    """

    def __init__(self, monkeypatch, chunks, kind=ChatReply):
        self.sent = []
        self.holds = asyncio.Event()
        self.hung_up = asyncio.Event()
        real_chunks = kind.chunks

        async def stalled(*arguments):
            monkeypatch.setattr(kind, "chunks", real_chunks)
            stream = real_chunks(*arguments)
            try:
                for _ in range(chunks):
                    self.sent.append(await anext(stream))
                    yield self.sent[-1]
                self.holds.set()
                await asyncio.Event().wait()
            finally:
                self.hung_up.set()

        monkeypatch.setattr(kind, "chunks", stalled)
        monkeypatch.setattr(async_engine, "_MOST_TOKENS_AT_ONCE", 1)
