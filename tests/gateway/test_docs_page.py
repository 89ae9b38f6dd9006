"""The page at /docs in headless Chromium, against real services with tiny models."""

import contextlib
import re

import pytest
from playwright.async_api import expect

from support.proxy import running_proxy
from support.recordings import sound, wav
from support.rest import CHAT, running_gateway
from support.stack import running_llm

pytestmark = pytest.mark.slow

PREFIX = "/team/llm"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
SAMPLE_NAME = re.compile("speech.ogg")


@pytest.fixture(scope="module")
async def vision(tiny):
    async with running_llm(tiny("smolvlm"), served_model_name=("team/vision",)) as llm:
        yield llm.address


@pytest.fixture(scope="module")
async def speech(brief_whisper):
    async with running_llm(brief_whisper, served_model_name=("team/speech",)) as llm:
        yield llm.address


@contextlib.asynccontextmanager
async def docs(browser, base_url):
    """Fails if the page throws, breaks its own policy or asks for anything outside `base_url`."""
    base_url = str(base_url).rstrip("/")
    faults = []
    async with await browser.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(f"{base_url}/") or faults.append(sent.url))
        await page.goto(f"{base_url}/docs")
        await expect(page.get_by_role("heading", name="Triptych")).to_be_visible()
        yield page
    assert not faults


@contextlib.asynccontextmanager
async def opened(page, path):
    """An operation's section, unfolded for the length of the block."""
    section = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))
    await section.locator(".opblock-summary-control").click()
    await expect(section.get_by_role("heading", name="Responses")).to_be_visible()
    if path.startswith("/v1/audio/") and await section.get_by_role("button", name="Execute").count():
        await expect(section.locator("[type=file]")).to_have_value(SAMPLE_NAME)
    yield section
    await section.locator(".opblock-summary-control").click()


async def execute(section):
    """Presses Execute, and returns the response once the page shows its status."""
    async with section.page.expect_response(lambda response: "/docs/" not in response.url) as sent:
        await section.get_by_role("button", name="Execute").click()
    response = await sent.value
    await expect(section.locator(".live-responses-table .response .response-col_status")).to_have_text(
        str(response.status)
    )
    return response


async def test_every_example_works_as_it_stands(browser, vision, speech):
    async with running_gateway(speech, vision) as http, docs(browser, http.base_url) as page:
        for path, methods in (await http.get("/openapi.json")).json()["paths"].items():
            (operation,) = methods.values()
            examples = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("examples")
            async with opened(page, path) as section:
                for title in examples or [None]:
                    if title:
                        await section.locator(".opblock-section-request-body .examples-select-element").select_option(
                            title
                        )
                    response = await execute(section)
                    assert response.status == 200, (path, title, await response.text())
                    assert not title or response.request.post_data_json == examples[title]["value"]


async def test_a_chosen_file_replaces_the_sample(browser, speech):
    own = {"name": "own.wav", "mimeType": "audio/wav", "buffer": wav(sound(0, 1))}
    async with running_gateway(speech) as http, docs(browser, http.base_url) as page:
        async with opened(page, TRANSCRIPTIONS) as section:
            await expect(section.get_by_placeholder("model")).to_have_value("team/speech")
            await section.locator("[type=file]").set_input_files(own)
            await section.locator('[data-property-name="response_format"] select').select_option("verbose_json")
            granularities = section.locator('[data-property-name="timestamp_granularities"] select')
            await granularities.select_option(["word", "segment"])
            reply = await (await execute(section)).json()
            assert reply["duration"] == 1 and "words" in reply
            await section.get_by_role("button", name="Reset").click()
            await expect(section.locator("[type=file]")).to_have_value(SAMPLE_NAME)
            assert (await execute(section)).status == 200
        async with opened(page, CHAT) as section:
            await expect(section).to_contain_text("None of the models that are served here can do this.")
            await expect(section.get_by_role("button", name="Execute")).to_have_count(0)


@pytest.mark.parametrize(("root_path", "strips"), [(PREFIX, True), (PREFIX, False), ("", True)])
async def test_a_key_opens_the_api_behind_a_proxy(browser, vision, root_path, strips):
    async with (
        running_gateway(vision, root_path=root_path, api_key=("secret",)) as http,
        running_proxy(http.base_url, PREFIX, strips) as base_url,
        docs(browser, base_url) as page,
        opened(page, "/v1/models/{name}") as section,
    ):
        assert (await execute(section)).status == 401
        await page.get_by_role("button", name="Authorize", exact=True).click()
        await page.locator(".modal-ux input").fill("secret")
        await page.get_by_role("button", name="Apply credentials").click()
        await page.get_by_role("button", name="Close").click()
        assert (await (await execute(section)).json())["id"] == "team/vision"
