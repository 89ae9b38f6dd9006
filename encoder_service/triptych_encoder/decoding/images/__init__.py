"""Decodes an image file to what a person would see: upright, opaque 8-bit sRGB."""

from triptych_encoder.decoding.images.decoding import decode_image
from triptych_encoder.decoding.images.header import RGB_BYTES, Header, read_header

__all__ = ["RGB_BYTES", "Header", "decode_image", "read_header"]
