"""Documents in the playground, and the choice of their pages."""

import pytest
from playwright.async_api import expect

from support.documents import pdf, tiff
from support.playground import ask, attach, file, legend, message, replayed

pytestmark = pytest.mark.slow


async def test_chosen_pages_are_counted_sent_reported_and_kept_over_a_reload(page):
    note = page.locator(".note")
    await attach(page, file("bill.pdf", pdf("ONE", "TWO", "THREE"), "application/pdf"))
    await expect(note).to_contain_text("3 pages")
    await page.get_by_label("Pages of bill.pdf").fill("9")
    await expect(page.locator("#attachments .refused")).to_have_count(1)
    await ask(page, "What is due?")
    await expect(page.locator("#notice")).to_contain_text("bill.pdf")
    await page.get_by_label("Pages of bill.pdf").fill("2-3")
    await expect(page.locator("#notice")).to_be_empty()
    await page.keyboard.press("Enter")
    await expect(message(page)).to_be_focused()
    await expect(note).to_contain_text("2 pages · 1 page left out")

    await page.reload()
    await expect(page.get_by_label("Pages of bill.pdf")).to_have_value("2-3")
    (item,) = (await replayed(page, await ask(page, "What is due?")))["media"]
    assert (item["type"], item["pages"]) == ("document", 2)
    assert (await legend(page, "tokens"))["image"] == str(item["tokens"])
    await expect(page.locator(".media")).to_contain_text("bill.pdf · 2 pages · 1 page left out")
    await expect(page.locator(".question figcaption")).to_contain_text("pages 2-3")


async def test_a_scan_gives_all_its_pages_whatever_its_name(page, tmp_path):
    paths = [tmp_path / "scan.tif", tmp_path / "SCAN0001", tmp_path / "download"]
    for path, data in zip(paths, (tiff("A", "B"), tiff("C", "D"), pdf("E", "F")), strict=True):
        path.write_bytes(data)
    await attach(page, *paths)
    await expect(page.locator(".note")).to_contain_text(["2 pages"] * 3)
    await expect(page.get_by_label("Pages of SCAN0001")).to_be_visible()
    (question,) = (await ask(page, "Read them.")).post_data_json["messages"]
    assert [part["type"] for part in question["content"]] == ["file", "file", "file", "text"]
