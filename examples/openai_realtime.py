"""Transcribes standard input live with the `openai` SDK. The audio is 16-bit mono PCM at 24 kHz.

arecord -q -t raw -f S16_LE -r 24000 | python examples/openai_realtime.py [BASE_URL]
"""

import base64
import sys
import threading

from openai import OpenAI
from openai.resources.realtime.realtime import RealtimeConnection


def send_audio(session: RealtimeConnection) -> None:
    while audio := sys.stdin.buffer.read(4800):
        session.input_audio_buffer.append(audio=base64.b64encode(audio).decode())
    session.input_audio_buffer.commit()  # In case the audio ends within a turn.
    session.input_audio_buffer.clear()  # Its answer comes after the last item has been committed.


def main(base_url: str = "http://127.0.0.1:8000/v1") -> None:
    client = OpenAI(base_url=base_url, api_key="unused")
    with client.realtime.connect(extra_query={"intent": "transcription"}) as session:
        threading.Thread(target=send_audio, args=(session,), daemon=True).start()
        unfinished, is_all_sent = set(), False
        for event in session:
            match event.type.rpartition(".")[2]:
                case "committed":
                    unfinished.add(event.item_id)
                case "delta":
                    print(event.delta, end="", flush=True)
                case "completed":
                    unfinished.remove(event.item_id)
                    print()
                case "cleared":
                    is_all_sent = True
                case "failed" | "error" if event.error.code != "input_audio_buffer_commit_empty":
                    sys.exit(event.error.message)
            if is_all_sent and not unfinished:
                return


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) <= 2 else sys.exit(__doc__)
