"""A model that thinks."""

import pytest
from playwright.async_api import expect

from support import checkpoints
from support.playground import MARKUP, answer_briefly, ask, playground
from support.scripts import Script
from support.stack import running_llm
from support.thinkers import THINKERS

pytestmark = pytest.mark.slow


async def test_thinking_is_folded_above_the_answer(browser, tmp_path, monkeypatch):
    thinker = THINKERS["qwen"]
    (plain := tmp_path / "plain").mkdir()
    folder = thinker.write(checkpoints.write_text_model(plain, "llama"), tmp_path / "thinker")
    Script(monkeypatch, folder).text = thinker.says(MARKUP, "Yes")
    async with running_llm(folder) as llm, playground(browser, llm) as page:
        await ask(page, "a")
        await expect(page.locator(".status")).to_contain_text("still thinking at its token limit")
        await page.get_by_label("Max tokens").fill("60")
        await ask(page, "b")
        for _ in ("live", "after a reload"):
            await expect(page.locator(".answer").last).to_have_text("Yes")
            thinking = page.locator(".thinking div").last
            await expect(thinking).to_be_hidden()
            await page.get_by_text("Thinking", exact=True).last.click()
            await expect(thinking).to_be_visible()
            await expect(thinking).to_have_text(MARKUP)
            await page.reload()
        await answer_briefly(page)
        request = await ask(page, "c")
        assert request.post_data_json["messages"][3] == {"role": "assistant", "content": "Yes", "reasoning": MARKUP}
