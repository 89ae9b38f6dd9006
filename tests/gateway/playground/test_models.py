"""One page in front of a vision model, a text model and a speech model."""

import numpy as np
import pytest
from playwright.async_api import expect

from support.playground import (
    TRANSCRIBE,
    Stall,
    ask,
    attach,
    button,
    file,
    legend,
    message,
    picture,
    playground,
    recording,
    send,
)
from support.recordings import wav
from support.stack import running_llm
from triptych_gateway.openai.audio.reply import TranscriptReply

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def llms(tiny, tiny_llama, brief_whisper):
    async with (
        running_llm(brief_whisper, served_model_name=("org/speech",)) as speech,
        running_llm(tiny("smolvlm"), served_model_name=("org/vision",)) as vision,
        running_llm(tiny_llama, served_model_name=("org/text",)) as text,
    ):
        yield speech, vision, text


@pytest.fixture
async def page(browser, llms):
    async with playground(browser, *llms) as opened:
        yield opened


async def choose(page, name):
    await page.get_by_label("Model").select_option(label=name)


async def test_the_page_invites_only_what_the_model_takes(page):
    invitation = page.locator("#invitation")
    await expect(invitation).to_have_text(
        "Ask vision something. Drop or paste images or documents anywhere on this page."
    )
    await choose(page, "text")
    await expect(invitation).to_have_text("Ask text something. It takes only text.")
    await expect(button(page, "Attach")).to_be_hidden()
    await expect(page.get_by_label("Media budget")).to_be_disabled()
    await expect(button(page, "Microphone")).to_be_hidden()
    await choose(page, "speech")
    await expect(invitation).to_contain_text("Drop or paste a recording")
    await expect(button(page, "Microphone")).to_be_visible()
    await expect(page.get_by_label("Max tokens")).to_be_disabled()
    await page.reload()
    await expect(invitation).to_contain_text("Drop or paste a recording")


async def test_a_conversation_goes_on_with_a_model_that_cannot_see_its_picture(page):
    await attach(page, picture())
    assert (await ask(page, "What is this?")).post_data_json["model"] == "org/vision"
    await choose(page, "text")
    await ask(page, "Go on.")
    await expect(page.locator("#notice")).to_contain_text("picture.png, earlier in the conversation")
    await button(page, "Leave it out").click()
    await expect(page.locator("#notice")).to_be_empty()
    sent = (await ask(page, "Go on.")).post_data_json
    assert sent["model"] == "org/text"
    assert sent["messages"][0]["content"] == [{"type": "text", "text": "What is this?"}]
    await expect(page.locator("summary span")).to_have_text(["vision", "text"])


async def test_a_recording_is_offered_to_the_speech_model_and_a_repeat_hits_the_cache(page):
    speech = recording()
    await page.get_by_label("Temperature").fill("0.0001")  # At 0, noise is retried at five more temperatures.
    await attach(page, speech)
    await button(page, "Use speech").click()
    await ask(page, "", TRANSCRIBE)
    await expect(page.locator(".media")).to_contain_text("cache miss")
    form = {"model": "org/speech", "file": speech, "temperature": "0.0001"}
    reply = await (await page.request.post(page.url + TRANSCRIBE[1:], multipart=form)).json()
    assert await page.locator(".answer").text_content() == reply["text"]
    assert (await legend(page, "tokens"))["audio"] == f"{reply['usage']['input_token_details']['audio_tokens']:,}"

    await attach(page, speech)
    await ask(page, "", TRANSCRIBE)
    await expect(page.locator(".media").last).to_contain_text("cache hit")
    await choose(page, "vision")
    assert len((await ask(page, "Hello")).post_data_json["messages"]) == 1


async def test_a_model_that_also_chats_has_a_choice_of_task(browser, tiny, page):
    await expect(page.get_by_role("group", name="Task")).to_be_hidden()
    async with running_llm(tiny("qwen3-asr")) as llm, playground(browser, llm) as own:
        await attach(own, recording())
        assert (await ask(own, "What is said?")).post_data_json["messages"]
        await own.get_by_text("Transcribe", exact=True).click()
        await own.reload()
        await expect(own.get_by_label("Max tokens")).to_be_disabled()
        await attach(own, recording())
        await ask(own, "", TRANSCRIBE)
        await expect(own.locator(".media").last).to_contain_text("cache")


async def test_a_stopped_transcript_shows_its_usage_so_far(page, monkeypatch):
    await choose(page, "speech")
    Stall(monkeypatch, chunks=1, kind=TranscriptReply)
    await attach(page, recording())
    await send(page, "", TRANSCRIBE)
    await expect(page.locator(".progress")).to_contain_text("Transcribing, 0 tokens so far")
    await button(page, "Stop").click()
    await expect(page.locator("summary")).to_contain_text("1,500 in · at least 0 out")


async def test_the_speech_model_says_what_it_lacks(page):
    await choose(page, "speech")
    await message(page).fill("Hello")
    await page.keyboard.press("Enter")
    await expect(page.locator("#notice")).to_contain_text("exactly one recording")

    await attach(page, file("notes.wav", b"words", "audio/wav"))
    await ask(page, "", TRANSCRIBE)
    await expect(page.locator("#notice")).to_contain_text("notes.wav: ")
    await page.get_by_label("Remove notes.wav").click()

    await attach(page, file("silence.wav", wav(np.zeros(16_000)), "audio/wav"))
    await ask(page, "", TRANSCRIBE)
    await expect(page.locator("article")).to_contain_text("No speech was found in this recording.")
    await expect(page.locator(".media")).to_contain_text("silence.wav")
    await expect(page.locator(".media")).not_to_contain_text("cache")
