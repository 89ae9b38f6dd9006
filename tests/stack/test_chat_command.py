"""Documents in `triptych chat`."""

import asyncio
import re

import pytest

from support.documents import pdf, tiff
from support.rest import running_gateway
from support.stack import running_llm
from triptych_cli import chat, main


async def test_each_file_has_its_own_pages_and_the_summary_says_what_was_left_out(tiny_vlm, tmp_path, capsys):
    bill = tmp_path / "bill.pdf"
    scan = tmp_path / "scan.tif"
    bill.write_bytes(pdf("A", "B", "C"))
    scan.write_bytes(tiff("D", "E"))
    media = ["--file", bill, "--pages", "2", "--file", scan, "--image", scan]
    async with running_llm(tiny_vlm) as llm, running_gateway(llm.address) as http:
        words = ["chat", "--url", http.base_url, *media, "--detail", "low", "--max-tokens", 1, "Read."]
        await asyncio.to_thread(chat.run, main.parse(list(map(str, words))))
    summary = re.sub(r"\d+x\d+|, cache \w+|, \d+ of \d+ tiles reused", "", capsys.readouterr().err)
    assert "  document of 1 page, : 16 tokens, 2 pages left out\n" in summary
    assert "  document of 2 pages, the first : 32 tokens\n" in summary
    assert "  image of : 16 tokens, 1 page left out (--file sends them all)\n" in summary


@pytest.mark.parametrize("before", [[], ["--image", "a.png"], ["--file", "a.pdf", "--pages", "1"]])
def test_pages_that_belong_to_no_file_are_refused(before, capsys):
    with pytest.raises(SystemExit):
        main.parse(["chat", *before, "--pages", "2", "Read."])
    assert "each --pages must follow its own --file" in capsys.readouterr().err
