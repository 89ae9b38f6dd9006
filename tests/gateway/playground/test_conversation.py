"""Asking, waiting, stopping and clearing."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from support.playground import (
    MARKUP,
    Stall,
    ask,
    attach,
    button,
    legend,
    message,
    picture,
    replayed,
    requests_to,
    send,
)
from support.rest import CHAT
from triptych_common.errors import Unavailable
from triptych_gateway.openai.sse import DONE, error_event, sse_event

pytestmark = pytest.mark.slow

BYTE_BY_BYTE = """text => {
    const bytes = [...new TextEncoder().encode(text)];
    const pull = stream => bytes.length ? stream.enqueue(Uint8Array.of(bytes.shift())) : stream.close();
    window.fetch = async () => new Response(new ReadableStream({pull}));
}"""


def chunks_of(stall):
    return [json.loads(event.removeprefix("data: ")) for event in stall.sent]


async def without_early_end(route):
    await route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})


async def test_a_conversation_shows_what_the_server_said_and_counted(page):
    await attach(page, picture(f"{MARKUP}.png"))
    request = await ask(page, "What is this?")
    (question,) = request.post_data_json["messages"]
    assert question["content"][0]["image_url"]["detail"] == "low"
    reply = await replayed(page, request)
    answer = reply["choices"][0]["message"]["content"]
    usage = reply["usage"]
    (item,) = reply["media"]
    assert await page.locator(".answer").text_content() == answer.lstrip()
    counts = {"text": usage["prompt_tokens_details"]["text_tokens"], "image": item["tokens"]}
    counts |= {"audio": 0, "video": 0, "output": usage["completion_tokens"]}
    assert (await legend(page, "tokens")).items() >= {name: f"{n:,}" for name, n in counts.items()}.items()
    assert (await legend(page, "timings")).keys() >= {"fetch", "preprocess", "encode", "queue", "prefill", "decode"}
    await expect(page.locator(".media")).to_contain_text(f"{MARKUP}.png · {item['width']}×{item['height']}")

    second = (await ask(page, "And then?")).post_data_json
    assert second["messages"][:2] == [question, {"role": "assistant", "content": answer}]
    assert (await legend(page, "tokens"))["cached"] != "0"

    await page.get_by_label("High").check()
    await ask(page, "Look closer.")
    assert int((await legend(page, "tokens"))["image"]) > item["tokens"]


async def test_a_double_click_asks_once_and_stops_nothing(page, monkeypatch):
    stall = Stall(monkeypatch, chunks=1)
    asked = requests_to(page, CHAT)
    await message(page).fill("Hello")
    place = await button(page, "Send").bounding_box()
    await button(page, "Send").dblclick(delay=20)
    await expect(page.locator(".progress")).to_contain_text("Waiting for the model to read")
    await page.mouse.click(place["x"] + 2, place["y"] + place["height"] / 2)  # A slow hand's second click.
    await expect(button(page, "Stop")).to_be_visible()
    await expect(message(page)).to_be_empty()
    assert len(asked) == 1 and not stall.hung_up.is_set()


async def test_a_long_wait_shows_words_and_time(page, monkeypatch):
    stall = Stall(monkeypatch, chunks=1)
    await page.clock.install()
    await send(page, "Hello")
    await stall.holds.wait()
    prompt_tokens = chunks_of(stall)[0]["usage"]["prompt_tokens"]
    await expect(page.locator(".progress")).to_contain_text(f"Waiting for the model to read {prompt_tokens} tokens")
    await page.clock.fast_forward(100_000)
    await expect(page.get_by_role("timer")).to_have_text(re.compile(r"^1\d\d s$"))
    await expect(page.locator("#announcer")).to_have_text("Waiting for the answer.")


async def test_a_stop_before_the_first_token_leaves_a_new_draft_alone(page, monkeypatch):
    Stall(monkeypatch, chunks=1)
    await send(page, "The old question")
    await message(page).fill("A new one")
    await button(page, "Stop").click()
    await expect(page.locator("article")).to_contain_text("Stopped before the answer began.")
    await button(page, "Edit").click()
    await expect(page.get_by_role("alert")).to_contain_text("Send or delete the message below")
    await expect(message(page)).to_have_value("A new one")

    (question,) = (await ask(page, "A new one")).post_data_json["messages"]
    assert question["content"] == [{"type": "text", "text": "A new one"}]
    await button(page, "Edit").click()
    await expect(message(page)).to_have_value("The old question")
    await expect(page.locator("article")).to_have_count(1)


async def test_a_stopped_answer_shows_the_servers_count_and_is_remembered(page, monkeypatch):
    await page.route(f"**{CHAT}", without_early_end)
    await page.get_by_label("Max tokens").fill("50")
    await attach(page, picture())
    stall = Stall(monkeypatch, chunks=4)
    await send(page, "Go on.")
    await stall.holds.wait()
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks_of(stall))
    usage = chunks_of(stall)[-1]["usage"]
    await expect(page.locator(".progress")).to_contain_text(f"{usage['completion_tokens']} tokens so far")
    assert await page.locator(".answer").text_content() == text.lstrip()

    await page.keyboard.press("Escape")
    await asyncio.wait_for(stall.hung_up.wait(), 30)
    await expect(page.locator("article").get_by_text("Stopped.", exact=True)).to_be_visible()
    await expect(page.locator("summary")).to_contain_text(
        f"{usage['prompt_tokens']} in · at least {usage['completion_tokens']} out"
    )
    assert (await legend(page, "tokens"))["image"] == str(usage["prompt_tokens_details"]["image_tokens"])
    await expect(page.get_by_role("alert").filter(visible=True)).to_have_count(0)
    assert (await ask(page, "More.")).post_data_json["messages"][1] == {"role": "assistant", "content": text}


async def test_clear_asks_first_and_keeps_the_draft(page):
    await expect(button(page, "Clear")).to_be_disabled()
    await ask(page, "Hello")
    await message(page).fill("Half a thought")
    await button(page, "Clear").press("Enter")
    await expect(page.get_by_role("dialog", name="Clear the conversation?")).to_be_visible()
    await page.keyboard.press("Enter")  # The harmless choice has the focus.
    await expect(page.get_by_role("dialog")).to_be_hidden()
    await expect(page.locator("article")).to_have_count(1)

    await button(page, "Clear").click()
    await button(page, "Clear it").click()
    await expect(page.locator("article")).to_have_count(0)
    await expect(message(page)).to_have_value("Half a thought")
    await expect(message(page)).to_be_focused()
    assert len((await ask(page, "Hello")).post_data_json["messages"]) == 1


@pytest.mark.parametrize(("ending", "shown"), [(error_event(Unavailable(MARKUP)), MARKUP), ("data: {", "broke off")])
async def test_a_failed_stream_is_reported_and_stays_text(page, ending, shown):
    text = f"{MARKUP} é 猫 🐈"
    await page.evaluate(BYTE_BY_BYTE, f'data: {{"choices":[{{"delta":{{"content":"{text}"}}}}]}}\r\n\r\n{ending}')
    await message(page).fill(MARKUP)
    await page.keyboard.press("Enter")
    await expect(page.locator("article").get_by_role("alert")).to_contain_text(shown)
    await expect(page.locator(".answer")).to_have_text(text)
    await expect(page.locator(".question")).to_have_text(MARKUP)
    await expect(page.locator("main img, main b")).to_have_count(0)


async def test_stages_that_do_not_add_up_are_declared(page):
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": {"text_tokens": 1}}
    for total_ms, shown in ((100, "other 40 ms"), (45, "15 ms over the total")):
        timings = {"prefill_ms": 20, "decode_ms": 40, "first_token_ms": 20, "total_ms": total_ms}
        stream = sse_event({"choices": [], "usage": usage, "media": [], "timings": timings}) + DONE
        await page.route(f"**{CHAT}", lambda route, _, stream=stream: route.fulfill(body=stream))
        await ask(page, "Hello")
        chart = page.locator(".timings").last
        await expect(chart).to_contain_text(shown)
        prefill = await chart.locator(".bar .prefill").bounding_box()
        decode = await chart.locator(".bar .decode").bounding_box()
        assert decode["width"] == pytest.approx(2 * prefill["width"], abs=1)


async def test_a_double_click_on_send_or_stop_leaves_the_cursor_in_the_message(page, monkeypatch):
    Stall(monkeypatch, chunks=1)
    await message(page).fill("Hello")
    for name in ("Send", "Stop"):
        await button(page, name).dblclick(delay=20)
        assert await page.evaluate("document.activeElement.id") == "prompt", name
