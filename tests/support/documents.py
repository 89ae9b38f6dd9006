"""PDFs and TIFFs for requests."""

import hashlib
import io
import struct
import zlib

from PIL import Image, ImageDraw, ImageFont, TiffImagePlugin

PAGE_PIXELS = (288, 144)
"""The own size of each page of `pdf` and `tiff`."""

_PASSWORD_PADDING = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")


def pdf(*words):
    """A PDF with one word on each page."""
    builder = PdfBuilder()
    for word in words:
        builder.page(writing(word))
    return builder.saved()


def tiff(*words):
    """A TIFF with one word on each page."""
    return tiff_of(*map(sheet, words))


def sheet(word):
    image = Image.new("RGB", PAGE_PIXELS, "white")
    ImageDraw.Draw(image).text((20, 90), word, "black", ImageFont.load_default(48), anchor="ls")
    return image


def tiff_of(*pages, **options):
    """A TIFF of images. A page may also be a pair of an image and its own options for Pillow."""
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for page in pages:
            image, own = page if isinstance(page, tuple) else (page, {})
            image.save(writer, "TIFF", **options | own)
            writer.newFrame()
    return file.getvalue()


def writing(word):
    return f"BT /Helv 24 Tf 10 27 Td <{word.encode('cp1252').hex()}> Tj ET"


class PdfBuilder:
    """Writes a PDF from the source of its objects."""

    def __init__(self):
        self._objects = [None, None]  # The catalog and the page tree.
        self.pages = []
        self.font = self.add("<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>")

    def add(self, source):
        """Returns a reference to the new object."""
        self._objects.append(source.encode("latin-1"))
        return f"{len(self._objects)} 0 R"

    def stream(self, content, entries=""):
        content = content if isinstance(content, str) else content.decode("latin-1")
        return self.add(f"<<{entries}/Length {len(content)}>>\nstream\n{content}\nendstream")

    def form(self, content, resources=""):
        return self.stream(content, f"/Subtype/Form/BBox[0 0 144 72]/Resources<<{resources}>>")

    def page(self, content="", entries="", box="0 0 144 72", resources=""):
        resources = f"/Resources<</Font<</Helv {self.font}>>{resources}>>"
        page = f"<</Type/Page/Parent 2 0 R/MediaBox[{box}]/Contents {self.stream(content)}{resources}{entries}>>"
        self.pages.append(self.add(page))
        return self

    def endless_page(self):
        """A page that loads at once, and would take days to render: patterns of patterns, each painted many times."""
        paint = "0 0 144 72 re f "
        content, resources = paint, ""
        for _ in range(6):
            entries = "/PatternType 1/PaintType 1/TilingType 1/BBox[0 0 144 72]/XStep 144/YStep 72"
            pattern = self.stream(content, f"{entries}/Resources<<{resources}>>")
            content, resources = "/Pattern cs /P scn " + paint * 100, f"/Pattern<</P {pattern}>>"
        return self.page(content, resources=resources)

    def greedy_page(self):
        """A page whose forms, each drawing the next many times, would fill any memory as it loads."""
        content, resources = "0 0 1 1 re f", ""
        for _ in range(8):
            content, resources = "/X Do " * 30, f"/XObject<</X {self.form(content, resources)}>>"
        return self.page(content, resources=resources)

    def saved(self, catalog="", trailer="", packed=False):
        """With `packed`, all that can be is in a compressed object stream, as PDF 1.5 allows."""
        self._objects[0] = f"<</Type/Catalog/Pages 2 0 R{catalog}>>".encode()
        self._objects[1] = f"<</Type/Pages/Count {len(self.pages)}/Kids[{' '.join(self.pages)}]>>".encode()
        objects = dict(enumerate(self._objects, 1))
        return _with_object_stream(objects) if packed else _with_table(objects, trailer)


def locked_pdf(user_password):
    """A blank page under the standard security handler, revision 2. An empty password leaves only the owner's."""
    owner, permissions, identifier = bytes(range(32)), -64, b"0123456789abcdef"
    padded = (user_password.encode() + _PASSWORD_PADDING)[:32]
    key = hashlib.md5(padded + owner + struct.pack("<i", permissions) + identifier).digest()[:5]
    user = _rc4(key, _PASSWORD_PADDING)
    builder = PdfBuilder().page()
    lock = builder.add(f"<</Filter/Standard/V 1/R 2/P {permissions}/O<{owner.hex()}>/U<{user.hex()}>>>")
    return builder.saved(trailer=f"/Encrypt {lock}/ID[<{identifier.hex()}><{identifier.hex()}>]")


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result, j = bytearray(), 0
    for i, byte in enumerate(data, 1):
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(result)


def _body(objects):
    """The start of a file, and the offset of each object in it."""
    file, offsets = bytearray(b"%PDF-1.7\n"), {}
    for number, source in objects.items():
        offsets[number] = len(file)
        file += b"%d 0 obj\n%s\nendobj\n" % (number, source)
    return bytes(file), offsets


def _with_table(objects, trailer):
    body, offsets = _body(objects)
    size = len(objects) + 1
    table = f"xref\n0 {size}\n0000000000 65535 f \n" + "".join(f"{at:010} 00000 n \n" for at in offsets.values())
    return body + f"{table}trailer\n<</Size {size}/Root 1 0 R{trailer}>>\nstartxref\n{len(body)}\n%%EOF\n".encode()


def _with_object_stream(objects):
    loose = {number: source for number, source in objects.items() if source.endswith(b"endstream")}
    packed = [number for number in objects if number not in loose]
    index = content = b""
    for number in packed:
        index += b"%d %d " % (number, len(content))
        content += objects[number] + b"\n"
    holder, data = len(objects) + 1, zlib.compress(index + content)
    entries = b"/Type/ObjStm/N %d/First %d/Filter/FlateDecode/Length %d" % (len(packed), len(index), len(data))
    body, offsets = _body(loose | {holder: b"<<%s>>\nstream\n%s\nendstream" % (entries, data)})
    rows = [(1, offsets[n], 0) if n in offsets else (2, holder, packed.index(n)) for n in range(1, holder + 1)]
    table = b"".join(struct.pack(">BIH", *row) for row in [(0, 0, 65535), *rows, (1, len(body), 0)])
    entries = b"/Type/XRef/W[1 4 2]/Size %d/Root 1 0 R/Length %d" % (holder + 2, len(table))
    ending = b"%d 0 obj\n<<%s>>\nstream\n%s\nendstream\nendobj\n" % (holder + 1, entries, table)
    return body + ending + b"startxref\n%d\n%%%%EOF\n" % len(body)
