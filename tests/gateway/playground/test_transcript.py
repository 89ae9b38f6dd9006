"""A transcript whose words play the recording."""

import pytest
from playwright.async_api import expect

from support.playground import MARKUP, TRANSCRIBE, ask, attach, file, message, playground, requests_to
from support.recordings import sound, wav
from support.stack import running_llm
from support.transcripts import scripted_llm, segment_of

pytestmark = pytest.mark.slow

WORDS = [(" Good", 1, 1.5), (" morning,", 2, 20), (f" {MARKUP}", 21, 40), ("日", 41, 60), ("本", 61, 80)]
POSITION = "player => [player.currentTime, player.paused]"


async def test_words_seek_the_recording_by_mouse_and_by_keyboard(browser):
    async with scripted_llm() as llm, playground(browser, llm.play(segment_of(WORDS))) as page:
        await attach(page, file("talk.wav", wav(sound(0, 40), rate=8000), "audio/wav"))
        await ask(page, "", TRANSCRIBE)
        player, current = page.locator("article audio"), page.locator("[aria-current]")
        words = page.locator(".answer").get_by_role("button")
        await expect(words).to_have_text([text.strip() for text, _, _ in WORDS])
        assert await page.locator(".answer").text_content() == f"Good morning, {MARKUP}日本"

        await words.first.click()
        await expect(current).to_have_text("morning,")  # By playing on.
        await words.nth(3).click()
        await expect(current).to_have_text("日")
        await page.keyboard.press("Space")
        position_s, is_paused = await player.evaluate(POSITION)
        assert 41 <= position_s < 60 and is_paused
        for key in ("End", "ArrowLeft", "ArrowLeft", "Enter"):
            await page.keyboard.press(key)
        await expect(current).to_have_text(MARKUP)
        await expect(page.locator('.answer [tabindex="0"]')).to_have_text([MARKUP])
        await player.evaluate("player => { player.pause(); player.currentTime = 20.5 }")
        await expect(current).to_have_count(0)

        await page.reload()
        await words.last.click()
        await expect(current).to_have_text("本")


async def test_a_model_without_word_times_is_asked_for_segments(browser, tiny):
    async with running_llm(tiny("qwen3-asr")) as llm, playground(browser, llm) as page:
        await page.get_by_text("Transcribe", exact=True).click()
        sent = requests_to(page, TRANSCRIBE)
        for count in (1, 2):
            await attach(page, file("talk.wav", wav(sound(0, 1)), "audio/wav"))
            await message(page).press("Enter")
            await expect(page.locator(".media")).to_have_count(count)
        assert len(sent) == 3  # The refusal is remembered.
        answer = page.locator(".answer").last
        assert await answer.get_by_role("button").text_content() == await answer.text_content()
