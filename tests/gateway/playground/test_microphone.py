"""Live text from the microphone: with a real Whisper, and with a WebSocket that the test answers."""

import asyncio
import base64
import contextlib
import json
import shutil

import av
import pytest
from playwright.async_api import expect

from support.pictures import ROOT
from support.playground import TRANSCRIBE, button, legend, message, opened
from support.recordings import wav
from support.rest import running_gateway
from support.stack import running_llm
from support.transcripts import scripted_llm, spoken
from triptych_common.models.hub import open_checkpoint

pytestmark = pytest.mark.slow

ITEM = "conversation.item.input_audio_transcription"
USAGE = {"input_tokens": 1500, "output_tokens": 4, "input_token_details": {"audio_tokens": 1500, "text_tokens": 0}}
KEEP_TRACKS = """
const real = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wish) => {
  const stream = await real(wish);
  [window.track] = stream.getTracks();
  return stream;
};
"""


@pytest.fixture(scope="module")
async def speaker(browser, tmp_path_factory):
    """A Chromium whose microphone hears a speech, over and over."""
    path = tmp_path_factory.mktemp("microphone") / "speech.wav"
    with av.open(ROOT / "examples" / "jfk.flac") as clip:
        path.write_bytes(wav([sample / 32768 for frame in clip.decode(audio=0) for sample in frame.to_ndarray()[0]]))
    flags = ["--disable-gpu", "--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={path}"]
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    async with await browser.browser_type.launch(executable_path=program, args=flags) as launched:
        yield launched


@pytest.fixture(scope="module")
async def llm():
    async with scripted_llm() as service:
        yield service


@pytest.fixture(scope="module")
async def url(llm):
    async with running_gateway(llm.address) as http:
        yield str(http.base_url)


class Server:
    """The other end of the page's WebSocket."""

    def __init__(self):
        self.audio = b""
        self.session = None
        self.hears = asyncio.Event()
        self.committed = asyncio.Event()
        self.closed = asyncio.Event()

    def accept(self, socket):
        self.socket = socket
        socket.on_message(lambda text: self._obey(json.loads(text)))
        socket.on_close(lambda *_: self.closed.set())
        self.send("session.created")

    def send(self, kind, item_id=None, **fields):
        self.socket.send(json.dumps({"type": kind, "item_id": item_id, **fields}))

    def begin(self, item_id, start_ms, text):
        self.send("input_audio_buffer.speech_started", item_id, audio_start_ms=start_ms)
        self.send(f"{ITEM}.delta", item_id, delta=text)

    def pause(self, item_id, end_ms):
        self.send("input_audio_buffer.speech_stopped", item_id, audio_end_ms=end_ms)
        self.send("input_audio_buffer.committed", item_id)

    def _obey(self, event):
        match event["type"]:
            case "session.update":
                self.session = event["session"]
                self.send("session.updated")
            case "input_audio_buffer.append":
                self.audio += base64.b64decode(event["audio"])
                self.hears.set()
            case "input_audio_buffer.commit":
                self.committed.set()


@contextlib.asynccontextmanager
async def listening(speaker, url, script=""):
    """A page whose microphone is on, and its Server. In the end, it must have released the microphone."""
    server = Server()
    async with opened(speaker, url, permissions=["microphone"]) as page:
        await page.route_web_socket("**/v1/realtime?intent=transcription", server.accept)
        await page.reload()
        await page.evaluate(f"() => {{ {KEEP_TRACKS} {script} }}")
        await message(page).fill("Anna Berg")
        await button(page, "Microphone").click()
        await server.hears.wait()
        yield page, server
        await expect(button(page, "Microphone")).to_be_enabled()
        await expect(button(page, "Microphone")).to_have_attribute("aria-pressed", "false")
        assert await page.evaluate("track.readyState") == "ended"


@pytest.mark.real_weights
async def test_speech_is_written_while_it_is_spoken(speaker):
    async with (
        running_llm(open_checkpoint("openai/whisper-tiny").folder, kv_cache_memory=256 << 20) as whisper,
        running_gateway(whisper.address, api_key=("secret",)) as http,
        opened(speaker, str(http.base_url), permissions=["microphone"]) as page,
    ):
        await page.get_by_label("API key").fill("secret")
        await page.keyboard.press("Enter")
        await button(page, "Microphone").click()
        await expect(page.locator(".answer")).to_contain_text("fellow", ignore_case=True)
        await expect(page.locator(".progress")).to_contain_text("Listening")
        await button(page, "Microphone").click()
        await expect(page.locator(".media")).to_contain_text("microphone.wav")
        await expect(page.locator(".failure")).to_have_count(0)


async def test_stopping_waits_for_the_last_words_and_keeps_the_recording(speaker, url):
    async with listening(speaker, url) as (page, server):
        assert server.session["audio"]["input"] == {
            "format": {"type": "audio/pcm", "rate": 24_000},
            "transcription": {"model": "scripted", "prompt": "Anna Berg"},
        }
        server.begin("a", 0, " Good")
        server.pause("a", 50)
        server.begin("b", 60, " How are")  # Before the first is complete.
        await expect(page.locator(".answer")).to_have_text("Good")
        server.send(f"{ITEM}.completed", "a", transcript="Good morning.", usage=USAGE)
        await expect(page.locator(".answer")).to_have_text("Good morning. How are")

        await page.keyboard.press("Escape")
        await server.committed.wait()
        await expect(page.locator(".progress")).to_contain_text("last words")
        assert await page.evaluate("track.readyState") == "ended"
        server.send("input_audio_buffer.committed", "b")
        server.send(f"{ITEM}.completed", "b", transcript="How are you?", usage=USAGE)
        await server.closed.wait()
        await expect(page.locator(".answer").get_by_role("button")).to_have_text(["Good morning.", "How are you?"])
        await expect(page.locator("summary")).to_contain_text("3,000 in · 8 out")
        assert (await legend(page, "tokens"))["audio"] == "3,000"
        duration = page.locator("article audio")
        await expect(duration).not_to_have_js_property("readyState", 0)
        assert await duration.evaluate("player => player.duration") == pytest.approx(len(server.audio) / 48e3, abs=1e-3)


async def test_a_closed_socket_leaves_a_recording_to_try_again(speaker, url, llm):
    llm.play(spoken("Good morning."))
    async with listening(speaker, url) as (page, server):
        server.begin("a", 0, " Good")
        await server.socket.close()
        await expect(page.locator(".failure")).to_contain_text("The connection broke off")
        async with page.expect_request(f"**{TRANSCRIBE}"):
            await button(page, "Try again").click()
        await expect(page.locator(".answer")).to_have_text("Good morning.")
        ((options, data),) = llm.requests
        assert options.prompt == "Anna Berg" and data[44:].startswith(server.audio)


async def test_a_turn_that_fails_is_marked_and_an_unplugged_microphone_ends_the_recording(speaker, url):
    async with listening(speaker, url) as (page, server):
        server.begin("a", 0, " Good")
        server.pause("a", 50)
        server.send(f"{ITEM}.failed", "a", error={"message": "The queue is full."})
        await expect(page.locator(".answer")).to_have_text("Good […]")
        await page.evaluate("track.dispatchEvent(new Event('ended'))")
        await server.committed.wait()
        server.send("error", error={"code": "input_audio_buffer_commit_empty", "message": "There is no audio."})
        await expect(page.locator(".failure")).to_have_text(
            "Some of the speech was not transcribed. The queue is full."
        )


async def test_a_browser_that_cannot_resample_says_its_rate_and_clearing_ends_all(speaker, url):
    refuse_once = """
    const proto = AudioContext.prototype, create = proto.createMediaStreamSource;
    proto.createMediaStreamSource = () => { proto.createMediaStreamSource = create; throw new Error() };
    """
    async with listening(speaker, url, refuse_once) as (page, server):
        assert server.session["audio"]["input"]["format"]["rate"] in (44_100, 48_000)
        await button(page, "Clear").click()
        await button(page, "Clear it").click()
        await server.closed.wait()


async def test_a_microphone_that_cannot_be_had_is_explained(speaker, url):
    async with opened(speaker, url, permissions=[]) as page:
        await message(page).fill("Anna Berg")
        for change, cause in [
            ("", "Allow it in the browser's settings"),
            ("navigator.mediaDevices.getUserMedia = async () => { throw { name: 'NotFoundError' } }", "No microphone"),
            ("delete Navigator.prototype.mediaDevices", "HTTPS or localhost"),
        ]:
            await page.evaluate(f"() => {{ {change} }}")
            await button(page, "Microphone").click()
            await expect(page.locator("#notice")).to_contain_text(cause)
        await expect(page.locator("article")).to_have_count(0)
        await expect(message(page)).to_have_value("Anna Berg")
