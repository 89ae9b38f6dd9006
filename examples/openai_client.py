"""Streams a description of an image with the `openai` SDK.

python examples/openai_client.py examples/cat.jpg [BASE_URL]
"""

import base64
import sys
from pathlib import Path

from openai import OpenAI


def main(image: str, base_url: str = "http://127.0.0.1:8000/v1") -> None:
    client = OpenAI(base_url=base_url, api_key="unused")
    url = "data:image/jpeg;base64," + base64.b64encode(Path(image).read_bytes()).decode()
    stream = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
                    {"type": "text", "text": "Describe this image in detail."},
                ],
            }
        ],
        temperature=0,
        max_tokens=64,
        stream=True,
        stream_options={"include_usage": True},
    )
    for chunk in stream:
        if chunk.choices:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
        if chunk.usage:
            print(f"\n\n{chunk.usage.to_json()}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
