"""The playground in headless Chromium, against real services with tiny models."""

import asyncio
import contextlib
import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from support.pictures import noise
from support.recordings import clip, sound, wav
from support.rest import CHAT, running_gateway
from support.stack import running_llm
from triptych_common.errors import Unavailable
from triptych_gateway.openai.chat.reply import ChatReply
from triptych_gateway.openai.sse import DONE, error_event, sse_event

KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>bold"
PICTURE = {"name": f"{MARKUP}.png", "mimeType": "image/png", "buffer": noise(0)}
RECORDING = {"name": "speech.wav", "mimeType": "audio/wav", "buffer": wav(sound(0, 1))}

HAND_OVER = """([type, name, mimeType, bytes]) => {
    const data = new DataTransfer(), how = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
    data.items.add(new File([new Uint8Array(bytes)], name, {type: mimeType}));
    document.activeElement.dispatchEvent(type === "drop" ? new DragEvent(type, how) : new ClipboardEvent(type, how));
}"""
BYTE_BY_BYTE = """text => {
    const bytes = [...new TextEncoder().encode(text)];
    const pull = stream => bytes.length ? stream.enqueue(Uint8Array.of(bytes.shift())) : stream.close();
    window.fetch = async () => new Response(new ReadableStream({pull}));
}"""


@pytest.fixture(scope="module")
async def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium on PATH")
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
async def llm(tiny):
    async with running_llm(tiny("smolvlm")) as service:
        yield service


@contextlib.asynccontextmanager
async def playground(browser, *llms, **settings):
    """Fails if the page throws, breaks its own policy or asks another host for anything."""
    async with running_gateway(*(llm.address for llm in llms), **settings) as http, await browser.new_page() as page:
        origin, faults = str(http.base_url), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.removeprefix("blob:").startswith(origin) or faults.append(sent.url))
        await page.goto(origin)
        await page.get_by_label("Temperature").fill("0")
        yield page
        assert not faults


@pytest.fixture
async def page(browser, llm):
    async with playground(browser, llm) as opened:
        await expect(opened.get_by_label("Model")).to_have_value("tiny")
        await opened.get_by_label("Max tokens").fill("6")
        yield opened


async def send(page, text, route=CHAT):
    await page.get_by_label("Message").fill(text)
    async with page.expect_request(f"**{route}") as sent:
        await page.keyboard.press("Enter")
    return await sent.value


async def ask(page, text, route=CHAT):
    request = await send(page, text, route)
    await expect(page.get_by_role("button", name="Send")).to_be_visible()
    return request


async def legend(page, chart):
    entries = await page.locator(f"article:last-child .{chart} li").all_text_contents()
    return dict(entry.split(" ", 1) for entry in entries)


def delta(text):
    return sse_event({"choices": [{"delta": {"content": text}}]})


async def test_the_page_needs_no_key_and_allows_no_outside_code(llm):
    async with running_gateway(llm.address, api_key=(KEY,)) as http:
        response = await http.get("/")
    policy = response.headers["content-security-policy"]
    assert response.status_code == 200 and policy.startswith("default-src 'none'")
    assert not re.search(r"unsafe|http|\*", policy)


@pytest.mark.slow
async def test_a_conversation_shows_what_the_server_said_and_counted(page):
    await page.locator("#picker").set_input_files(PICTURE)
    first = (await ask(page, "What is this?")).post_data_json
    assert first["messages"][0]["content"][0]["image_url"]["detail"] == "low"
    reply = await (await page.request.post(page.url + CHAT[1:], data=first | {"stream": False})).json()
    answer, usage, (item,) = reply["choices"][0]["message"], reply["usage"], reply["media"]
    assert await page.locator(".answer").text_content() == answer["content"].lstrip()
    counts = {"text": usage["prompt_tokens_details"]["text_tokens"], "image": item["tokens"]}
    counts |= {"audio": 0, "video": 0, "output": usage["completion_tokens"]}
    assert (await legend(page, "tokens")).items() >= {name: f"{n:,}" for name, n in counts.items()}.items()
    assert (await legend(page, "timings")).keys() >= {"fetch", "preprocess", "encode", "queue", "prefill", "decode"}
    await expect(page.locator(".media")).to_contain_text(f"{MARKUP}.png · {item['width']}×{item['height']}")

    second = (await ask(page, "And then?")).post_data_json
    assert second["messages"][:2] == [first["messages"][0], {"role": "assistant", "content": answer["content"]}]
    assert (await legend(page, "tokens"))["cached"] != "0"

    await page.get_by_label("High").check()
    await ask(page, "Look closer.")
    assert int((await legend(page, "tokens"))["image"]) > item["tokens"]
    await page.set_viewport_size({"width": 360, "height": 700})
    assert await page.locator("html, #scroller").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")

    await page.get_by_role("button", name="Clear").click()
    assert len((await ask(page, "Hello")).post_data_json["messages"]) == 1
    await expect(page.locator("article")).to_have_count(1)


@pytest.mark.slow
async def test_files_are_dropped_pasted_and_removed(page):
    video = {"name": "film.mp4", "mimeType": "", "buffer": clip(0)}
    notes = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"words"}
    for how, file in (("drop", PICTURE), ("paste", RECORDING), ("drop", video), ("paste", notes)):
        await page.evaluate(HAND_OVER, [how, file["name"], file["mimeType"], list(file["buffer"])])
    await expect(page.get_by_role("alert")).to_contain_text("notes.txt")
    await expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 90)
    await expect(page.locator("#attachments audio")).to_have_js_property("duration", 1)
    await page.get_by_label(f"Remove {PICTURE['name']}").click()
    (message,) = (await ask(page, "Listen.")).post_data_json["messages"]
    assert [part["type"] for part in message["content"]] == ["audio_url", "video_url", "text"]


@pytest.mark.slow
async def test_a_refusal_keeps_the_draft(page):
    await page.locator("#picker").set_input_files(PICTURE | {"buffer": b"not a picture"})
    request = await ask(page, "What is this?")
    refusal = await (await page.request.post(request.url, data=request.post_data_json)).json()
    await expect(page.get_by_role("alert")).to_have_text(refusal["error"]["message"])
    await expect(page.get_by_label("Message")).to_have_value("What is this?")
    await expect(page.locator("#attachments figure")).to_have_count(1)
    await expect(page.locator("article")).to_have_count(0)


@pytest.mark.parametrize(("ending", "shown"), [(error_event(Unavailable(MARKUP)), MARKUP), ("data: {", "broke off")])
@pytest.mark.slow
async def test_a_failed_stream_is_reported_and_stays_text(page, ending, shown):
    text = f"{MARKUP} é 猫 🐈"
    await page.evaluate(BYTE_BY_BYTE, f'data: {{"choices":[{{"delta":{{"content":"{text}"}}}}]}}\r\n\r\n{ending}')
    await page.get_by_label("Message").fill(MARKUP)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text(shown)
    await expect(page.locator(".answer")).to_have_text(text)
    await expect(page.get_by_label("Message")).to_have_value(MARKUP)
    await expect(page.locator("main img, main b")).to_have_count(0)


@pytest.mark.parametrize(("total", "shown"), [(100, "other 40 ms"), (45, "15 ms over the total")])
@pytest.mark.slow
async def test_stages_that_do_not_add_up_are_declared(page, total, shown):
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": {"text_tokens": 1}}
    timings = {"prefill_ms": 20, "decode_ms": 40, "first_token_ms": 20, "total_ms": total}
    stream = sse_event({"choices": [], "usage": usage, "media": [], "timings": timings}) + DONE
    await page.route(f"**{CHAT}", lambda route: route.fulfill(body=stream))
    await ask(page, "Hello")
    await expect(page.locator(".timings")).to_contain_text(shown)
    prefill, decode = [(await page.locator(f".bar .{name}").bounding_box())["width"] for name in ("prefill", "decode")]
    assert decode == pytest.approx(2 * prefill, abs=1)


@pytest.mark.slow
async def test_text_shows_as_it_comes_and_stop_hangs_up(page, monkeypatch):
    hung_up = asyncio.Event()

    async def stall(*_):
        try:
            yield delta("So far")
            await asyncio.Event().wait()
        finally:
            hung_up.set()

    with monkeypatch.context() as patch:
        patch.setattr(ChatReply, "chunks", stall)
        await send(page, "Go on.")
        await expect(page.locator(".answer")).to_have_text("So far")
    await page.get_by_role("button", name="Stop").click()
    await asyncio.wait_for(hung_up.wait(), 30)
    await expect(page.get_by_text("Stopped.")).to_be_visible()
    await expect(page.get_by_role("alert")).to_have_count(0)
    assert (await ask(page, "More.")).post_data_json["messages"][1] == {"role": "assistant", "content": "So far"}


@pytest.mark.slow
async def test_the_key_is_asked_for_and_only_sent_as_a_header(browser, llm):
    async with playground(browser, llm, api_key=(KEY,)) as page:
        await page.get_by_label("Max tokens").fill("1")
        await ask(page, "Hello")
        await expect(page.get_by_role("alert")).to_contain_text("API key")
        await expect(page.get_by_label("API key")).to_be_focused()
        await page.get_by_label("API key").fill(KEY)
        request = await ask(page, "Hello")
        await expect(page.locator(".report")).to_be_visible()
        await expect(page.get_by_label("Model")).to_have_value("tiny")
        assert request.headers["authorization"] == f"Bearer {KEY}" and KEY not in request.url + page.url
        assert await page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


@pytest.mark.parametrize("prefix", ["behind/proxy", "behind/proxy/"])
@pytest.mark.slow
async def test_a_path_prefix_is_kept(page, prefix):
    root = page.url

    async def proxy(route):
        await route.fulfill(response=await route.fetch(url=re.sub("behind/proxy/?", "", route.request.url)))

    await page.route(re.compile("/behind/proxy"), proxy)
    async with page.expect_response(f"{root}behind/proxy/v1/models"):
        await page.goto(root + prefix)
    await expect(page.get_by_label("Model")).to_have_value("tiny")


@pytest.mark.slow
async def test_a_speech_model_transcribes_one_recording(browser, brief_whisper):
    async with running_llm(brief_whisper) as speech, playground(browser, speech) as page:
        await expect(page.get_by_label("Max tokens")).to_be_disabled()
        await page.get_by_label("Message").fill("Hello")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("exactly one recording")
        await page.locator("#picker").set_input_files(RECORDING)
        await page.get_by_label("Temperature").fill("0.0001")  # At 0, noise is retried at five more temperatures.
        await ask(page, "", "/v1/audio/transcriptions")
        form = {"file": RECORDING, "temperature": "0.0001"}
        reply = await (await page.request.post(f"{page.url}v1/audio/transcriptions", multipart=form)).json()
        assert await page.locator(".answer").text_content() == reply["text"]
        assert (await legend(page, "tokens"))["audio"] == f"{reply['usage']['input_token_details']['audio_tokens']:,}"
