"""PDFs and TIFFs over the encoder's protocol."""

import io

import pypdfium2
import pytest
import torch
from PIL import Image

from support.documents import PAGE_PIXELS, PdfBuilder, locked_pdf, pdf, sheet, tiff, tiff_of, writing
from support.encoding import describe, description_of, encode_pages, encoder_stub, ranges_of
from support.pictures import noise, saved
from support.stack import refusal
from triptych.v1 import common_pb2
from triptych.v1 import encoder_pb2 as pb
from triptych_common import errors
from triptych_encoder.decoding.documents import tiff as tiff_decoding
from triptych_encoder.decoding.documents.pdf import PdfFile
from triptych_encoder.decoding.documents.selection import Selection

IMAGE = common_pb2.MODALITY_IMAGE
LOW = {"detail": common_pb2.DETAIL_LOW}
WORDS = ("ONE", "TWO", "THREE")


def sides(size):
    return size.width, size.height


def rendered(data, index, scale):
    """A PNG of a page, by the library's own way of rendering."""
    with pypdfium2.PdfDocument(data) as document:
        return saved(document[index].render(scale=scale).to_pil())


@pytest.fixture
def loaded(monkeypatch):
    """A list that gains an entry for each page that is rendered or decoded. A PDF's is the size that it was given."""
    pages, real_render, real_decode = [], PdfFile.rendered, tiff_decoding.decode_page
    monkeypatch.setattr(PdfFile, "rendered", lambda *given: pages.append(given[2].sides) or real_render(*given))
    monkeypatch.setattr(tiff_decoding, "decode_page", lambda *given: pages.append(None) or real_decode(*given))
    return pages


@pytest.mark.parametrize("build", [pdf, tiff])
async def test_pages_are_described_unrendered_and_a_known_document_is_not_sent_again(tiny_vlm, loaded, build):
    data = build(*WORDS)
    async with encoder_stub(tiny_vlm) as stub:
        whole = await describe(stub, data)
        assert [(page.number, sides(page.size)) for page in whole.pages] == [(n, PAGE_PIXELS) for n in (1, 2, 3)]
        assert (whole.total_pages, sides(whole.size), loaded) == (3, PAGE_PIXELS, [])
        first = ranges_of(await encode_pages(stub, data, [LOW | {"page": n} for n in (1, 2, 3)]))
        replies = await encode_pages(stub, data, [LOW, LOW | {"page": 1}], pages="3, 1", send=False)
        assert len(loaded) == 3
        salted = await encode_pages(stub, data, [LOW], cache_salt="another")
    chosen = description_of(replies)
    assert ([page.number for page in chosen.pages], chosen.total_pages) == ([3, 1], 3)
    again = ranges_of(replies)
    assert [(done.page, done.cached) for _, done in first + again] == [
        *((n, False) for n in (1, 2, 3)),
        *((n, True) for n in (3, 1)),
    ]
    assert torch.equal(again[0][0], first[2][0]) and not torch.equal(first[0][0], first[2][0])
    assert salted[0].HasField("data_needed") and not salted[-1].done.reused_tiles


async def test_a_page_gives_the_tiles_of_the_image_that_it_is(tiny_vlm, loaded):
    size = {"size": {"width": 72, "height": 36}}
    cases = [(pdf(*WORDS), rendered(pdf(*WORDS), 1, 0.5), size), (tiff(*WORDS), saved(sheet("TWO")), {})]
    async with encoder_stub(tiny_vlm) as stub:
        for data, image, wanted in cases:
            ((page, page_done),) = ranges_of(await encode_pages(stub, data, [wanted | {"page": 2}]))
            ((same, done),) = ranges_of(await encode_pages(stub, image, [wanted], modality=IMAGE))
            assert torch.equal(page, same) and done.cached
            assert (done.size, done.page) == (page_done.size, 0) and done.size.width
    assert loaded[0] == (72, 36)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2-vl", "mllama", "gemma3", "internvl", "llava-onevision"])
async def test_each_kind_of_tower_sees_a_pdfs_page_whole_and_in_proportion(tiny, family):
    """Its embeddings are much nearer to those of its image than to those of its mirror image."""
    data = PdfBuilder().page("1 0 0 rg 0 0 50 72 re f 0 0 1 rg 50 30 50 42 re f").saved()
    image = rendered(data, 0, 2)
    mirrored = saved(Image.open(io.BytesIO(image)).transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    options = {"mm_processor_kwargs": '{"do_pan_and_scan": true, "pan_and_scan_min_crop_size": 32}'}
    options = options if family == "gemma3" else {}
    async with encoder_stub(tiny(family)) as stub:
        ((page, done),) = ranges_of(await encode_pages(stub, data, [{}], **options))
        ((same, image_done),) = ranges_of(await encode_pages(stub, image, [{}], modality=IMAGE, **options))
        ((other, _),) = ranges_of(await encode_pages(stub, mirrored, [{}], modality=IMAGE, **options))
    assert (done.size, done.tiles) == (image_done.size, image_done.tiles)
    assert (page - same).norm() < (page - other).norm() / 4


@pytest.mark.parametrize("build", [pdf, tiff])
async def test_as_an_image_a_document_gives_its_first_page_and_says_how_many_it_has(tiny_vlm, build):
    data = build(*WORDS)
    async with encoder_stub(tiny_vlm) as stub:
        replies = await encode_pages(stub, data, [LOW], modality=IMAGE, header_first=True)
        known = await encode_pages(stub, data, [LOW], modality=IMAGE, send=False)
        ((first, _),) = ranges_of(await encode_pages(stub, data, [LOW | {"page": 1}]))
        assert (await describe(stub, noise(0), modality=IMAGE)).total_pages == 0
    description = description_of(replies)
    assert (description.total_pages, list(description.pages), sides(description.size)) == (3, [], PAGE_PIXELS)
    assert replies[1].header.pixels == PAGE_PIXELS[0] * PAGE_PIXELS[1]
    assert description_of(known) == description
    ((embeddings, done),) = ranges_of(replies)
    assert torch.equal(embeddings, first) and done.page == 0


async def test_a_transparent_page_takes_the_streams_background(tiny_vlm):
    data = tiff_of(sheet("ONE"), Image.new("RGBA", (40, 40)))
    red = {"media_io_kwargs": '{"image": {"rgba_background_color": [255, 0, 0]}}'}
    async with encoder_stub(tiny_vlm) as stub:
        for colour, options in [("white", {}), ("red", red)]:
            replies = await encode_pages(stub, data, [LOW | {"page": 2}], **options)
            plain = await encode_pages(stub, saved(Image.new("RGB", (40, 40), colour)), [LOW], modality=IMAGE)
            assert plain[-1].done.cached
        assert description_of(replies).background == b"\xff\0\0"
        assert (await describe(stub, data, pages="1", **red)).background == b""


async def test_a_description_names_the_tower_and_tells_a_frame_list(tiny):
    frames = saved(sheet("A"), "JPEG") * 2
    async with encoder_stub(tiny("qwen2-vl")) as stub:
        info = await stub.Info(pb.EncoderServiceInfoRequest())
        video = await describe(stub, frames, modality=common_pb2.MODALITY_VIDEO)
        document = await describe(stub, tiff("A"))
    assert (video.frame_list, document.frame_list) == (True, False)
    assert video.tower_fingerprint == document.tower_fingerprint == info.tower_fingerprint != ""
    assert common_pb2.MODALITY_DOCUMENT not in info.modalities


async def test_what_is_wrong_with_a_file_is_said_when_it_is_described(tiny_vlm):
    lacking = PdfBuilder().page(writing("ONE"))
    lacking.pages.append("99 0 R")
    whole, scan = pdf(*WORDS), tiff(*WORDS)
    updated = whole + b"9 0 obj\n<<>>\nendobj\n10 0 obj\n<</Len"
    cases = [
        (b"", "is empty"),
        (noise(0), "`image_url`"),
        (b"%PDF-1.7\n" + noise(0)[:200], "PDF is damaged"),
        (whole[: len(whole) // 2], "PDF is damaged or truncated"),
        (updated, "PDF is truncated"),
        (locked_pdf("secret"), "PDF needs a password"),
        (PdfBuilder().saved(), "PDF has no pages"),
        (lacking.saved(), "Page 2 of the PDF"),
        (PdfBuilder().page().saved("/AcroForm<</Fields[]/XFA[]>>/NeedsRendering true"), "XFA"),
        (pdf(*"ABCDE"), "5 pages of the document are asked for, and the limit is 4 (--max-document-pages)"),
        (scan[:6], "TIFF is damaged"),
        (scan[: len(scan) // 2], "TIFF is damaged or truncated after page 2"),
        (scan[:-1000], "Page 3 of the TIFF"),
    ]
    async with encoder_stub(tiny_vlm, max_document_pages=4, max_image_pixels=50_000) as stub:
        for data, cause in cases:
            error = await refusal(describe(stub, data))
            assert type(error) is errors.InvalidMedia and cause in error.message
        large = tiff_of(sheet("ONE"), Image.new("1", (400, 300)))
        error = await refusal(describe(stub, large))
        assert type(error) is errors.TooLarge and "Page 2" in error.message and "--max-image-pixels" in error.message
        for data in (large, lacking.saved(), pdf(*"ABCDE"), locked_pdf(""), b"\xef\xbb\xbfWarning: x\n" + whole):
            assert len((await describe(stub, data, pages="1")).pages) == 1
        assert (await describe(stub, scan[: len(scan) // 2], modality=IMAGE)).total_pages == 2


async def test_only_a_documents_described_pages_can_be_asked_for(tiny_vlm):
    async with encoder_stub(tiny_vlm) as stub:
        for data, wanted, fields, param in [
            (tiff(*WORDS), {"page": 2}, {"pages": "1,3"}, "rows.page"),
            (tiff(*WORDS), {"page": 1}, {"modality": IMAGE}, "rows.page"),
            (tiff(*WORDS), {}, {"modality": IMAGE, "pages": "2"}, "open.pages"),
            (tiff(*WORDS), {}, {"pages": "4"}, "open.pages"),
            (tiff(*WORDS), {"size": {"width": 10**6, "height": 10**6}}, {}, "rows.size"),
        ]:
            error = await refusal(encode_pages(stub, data, [wanted], **fields))
            assert (type(error), error.param) == (errors.InvalidRequest, param)


@pytest.mark.slow
async def test_a_model_without_images_takes_no_document(tiny):
    async with encoder_stub(tiny("whisper")) as stub:
        assert type(await refusal(describe(stub, pdf("A")))) is errors.Unsupported


@pytest.mark.parametrize(
    ("text", "numbers"),
    [("", [*range(1, 10)]), ("1-3,7", [1, 2, 3, 7]), (" 7 , 2 - 3 ", [7, 2, 3]), ("8-", [8, 9]), ("4\u20134", [4])],
)
def test_pages_are_chosen_in_the_callers_order(text, numbers):
    assert Selection(text, 9).numbers(9) == numbers


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "such as") for text in ("a", "1,,2", "-3", "1-2-3", "1 2", "\u0661", "9" * 5000)),
        ("0-2", "no page 0"),
        ("3-1", "backwards"),
        ("2-0", "backwards"),
        ("1-3,2", "page 2 more than once"),
        ("10-", "ends at page 9"),
        ("1-999999999999", "ends at page 9"),
        ("1-6", "--max-document-pages"),
        ("1," * 10**6, "--max-document-pages"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_choice_of_pages_is_refused(text, cause):
    with pytest.raises(errors.RequestError, match=cause) as raised:
        Selection(text, 5).numbers(9)
    assert raised.value.http_status == 400
