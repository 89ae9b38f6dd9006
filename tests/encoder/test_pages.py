"""What a page of a PDF or a TIFF looks like."""

import contextlib
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from support.documents import PdfBuilder, pdf, sheet, tiff, tiff_of
from support.pictures import saved
from triptych_common.errors import InvalidMedia
from triptych_common.media import Size
from triptych_common.settings import EncoderSettings
from triptych_encoder.decoding.documents import tiff as tiff_decoding
from triptych_encoder.decoding.documents.pdf import PdfFile, is_pdf
from triptych_encoder.decoding.documents.processes import Processes

LIMITS = EncoderSettings(model="")
RED, WHITE = (255, 0, 0), (255, 255, 255)
RED_CORNER = "1 0 0 rg 0 36 36 36 re f"  # At the top left.


@contextlib.asynccontextmanager
async def opened(*files):
    async with contextlib.aclosing(Processes()) as processes:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(contextlib.closing(PdfFile(data, processes, LIMITS))) for data in files]


async def pdf_pages(data, size=None):
    pages = []
    async with opened(data) as (file,):
        for number in range(1, await file.count_pages() + 1):
            wanted = size or (await file.measure([number]))[0]
            async with file.rendered(number, wanted) as pixels:
                pages.append(Image.frombytes("RGB", wanted.sides, pixels))
    return pages


def tiff_pages(data):
    directories = enumerate(tiff_decoding.find_directories(data), 1)
    pages = [tiff_decoding.measure_page(data, number, at, LIMITS) for number, at in directories]
    pictures = [tiff_decoding.decode_page(data, page, LIMITS.max_image_pixels, b"") for page in pages]
    return [Image.fromarray(np.asarray(picture)) for picture in pictures]  # Without `info`, which == compares too.


def ink(page):
    """The box around all that is not white."""
    return ImageOps.invert(page).getbbox()


async def test_a_pdfs_page_is_upright_cropped_and_on_white():
    builder = PdfBuilder()
    for entries in ("", "/Rotate 90", "/Rotate 180", "/Rotate -90", "/CropBox[18 18 90 54]"):
        builder.page(RED_CORNER, entries)
    pages = await pdf_pages(builder.saved())
    assert [(page.size, ink(page)) for page in pages] == [
        ((288, 144), (0, 0, 72, 72)),
        ((144, 288), (72, 0, 144, 72)),
        ((288, 144), (216, 72, 288, 144)),
        ((144, 288), (0, 216, 72, 288)),
        ((144, 72), (0, 0, 36, 36)),
    ]
    assert all({colour for _, colour in page.getcolors()} == {RED, WHITE} for page in pages)


async def test_a_pdfs_page_fills_any_size():
    (page,) = await pdf_pages(PdfBuilder().page(RED_CORNER).saved(), Size(1001, 30))
    assert ink(page) == (0, 0, pytest.approx(250, abs=1), 15)


@pytest.mark.parametrize("turn_s", [0, 600])
async def test_a_pdfs_own_size_counts_its_user_unit_and_is_bounded(monkeypatch, turn_s):
    monkeypatch.setattr("triptych_encoder.decoding.documents.pdf._TURN_S", turn_s)
    builder = PdfBuilder().page().page(entries="/UserUnit 2.5").page(entries="/UserUnit 75000")
    builder.page(box="0 0 1000000 0.01").page(box="0 0 0 0").page(box="0 0 2384 3370")
    async with opened(builder.saved(), builder.saved(packed=True)) as files:
        for file in files:
            sizes = [size.sides for size in await file.measure(range(1, 7))]
            assert sizes == [(288, 144), (720, 360), (8192, 4096), (32768, 1), (1224, 1584), (4768, 6740)]


async def test_form_fields_and_annotations_are_drawn_unless_they_are_hidden():
    builder = PdfBuilder()
    look = f"/AP<</N {builder.form('1 0 0 rg 0 0 144 72 re f')}>>"
    text = "/Subtype/Widget/FT/Tx/DA(/Helv 20 Tf 0 g)"
    kinds = [f"/Subtype/Stamp{look}", f"{text}/T(a)/V(42){look}", f"{text}/T(b)/V(42)", "/Subtype/Square/C[0 0 1]"]
    kinds += [f"/Subtype/Stamp/F 2{look}", f"{text}/T(c)"]
    notes = [builder.add(f"<</Type/Annot/Rect[36 18 108 54]{kind}>>") for kind in kinds]
    for note in notes:
        builder.page(entries=f"/Annots[{note}]")
    fields = f"/Fields[{notes[1]} {notes[2]} {notes[5]}]/DR<</Font<</Helv {builder.font}>>>>"
    stamp, drawn, typed, square, hidden, empty = await pdf_pages(builder.saved(f"/AcroForm<<{fields}>>"))
    assert ink(stamp) == ink(drawn) == (72, 36, 216, 108) and drawn.getpixel((100, 50)) == RED
    assert ink(typed) and ink(square)
    assert ink(hidden) is ink(empty) is None


async def test_text_in_a_font_that_is_not_embedded_is_drawn():
    short, long = await pdf_pages(pdf("I", "INVOICE"))
    assert ink(long)[2] > 150 > ink(short)[2]


def test_an_image_that_mentions_a_pdf_is_none():
    assert not is_pdf(saved(sheet("A"), "JPEG", comment="%PDF-1.7"))


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_each_page_of_a_tiff_has_its_own_kind_of_samples_and_orientation(options):
    upright = sheet("ONE")
    sideways = (upright.transpose(Image.Transpose.ROTATE_90), {"tiffinfo": {Tag.Orientation: 6}})
    grey = upright.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    clear = Image.merge("LA", [Image.new("L", grey.size), ImageOps.invert(grey)])
    pages = tiff_pages(tiff_of(sheet("TWO").quantize(), sideways, deep, clear, upright, **options))
    assert pages[0] != upright and pages[1:] == [upright] * 4


def test_a_faxs_pixels_are_made_square():
    fax = sheet("FAX").convert("1")
    pages = tiff_pages(
        tiff_of(
            (fax, {"dpi": (204, 98)}),
            (fax, {"dpi": (200, 400)}),
            (fax, {"dpi": (200, 100), "tiffinfo": {Tag.Orientation: 8}}),
            (fax, {"dpi": (300, 1)}),
            (fax, {"dpi": (0, 0)}),
            compression="group4",
        )
    )
    assert [page.size for page in pages] == [(288, 300), (576, 144), (288, 288), (288, 144), (288, 144)]


def test_thumbnails_and_masks_are_no_pages():
    small = sheet("ONE").reduce(8)
    thumbnail, mask, old = ((small, {"tiffinfo": tags}) for tags in ({254: 1}, {254: 4}, {255: 2}))
    page = (sheet("TWO"), {"tiffinfo": {254: 2}})
    assert tiff_pages(tiff_of(thumbnail, sheet("ONE"), mask, page, old)) == [sheet("ONE"), sheet("TWO")]
    assert tiff_pages(tiff_of(thumbnail)) == [small]


def test_a_chain_of_directories_that_loops_ends_there():
    data = bytearray(tiff("ONE", "TWO"))
    first, last = tiff_decoding.find_directories(bytes(data))
    struct.pack_into("<I", data, last + 2 + 12 * data[last], first)
    assert tiff_pages(bytes(data)) == [sheet("ONE"), sheet("TWO")]


def test_a_chain_of_directories_is_not_followed_without_end():
    chain = b"".join(struct.pack("<HI", 0, 14 + 6 * index) for index in range(70_000))
    with pytest.raises(InvalidMedia, match="more than 65,536 pictures"):
        tiff_decoding.find_directories(b"II*\0\x08\0\0\0" + chain)


def test_a_last_strip_may_be_counted_too_long():
    data = tiff("ONE")
    entry = struct.pack("<HHI", Tag.StripByteCounts, 4, 1)
    overstated = data.replace(entry + struct.pack("<I", 288 * 144 * 3), entry + struct.pack("<I", 288 * 200 * 3))
    assert overstated != data and tiff_pages(overstated) == [sheet("ONE")]
