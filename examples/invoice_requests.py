"""Writes a batch file that asks for the fields of each invoice in a folder. Its subfolders say whom to bill.

python examples/invoice_requests.py examples/invoices > requests.jsonl
"""

import base64
import json
import sys
from pathlib import Path

QUESTION = "Give the seller's name, the invoice number, the date and the total due as JSON."
FIELDS = {
    "seller": {"type": "string", "maxLength": 60},
    "invoice_number": {"type": "string", "maxLength": 20},
    "date": {"type": "string", "format": "date"},
    "total_due": {"type": "number"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def request(folder: Path, path: Path) -> dict[str, object]:
    name = path.relative_to(folder)
    document = {"filename": path.name, "file_data": base64.b64encode(path.read_bytes()).decode(), "detail": "low"}
    content = [{"type": "file", "file": document}, {"type": "text", "text": QUESTION}]
    body = {
        "messages": [{"role": "user", "content": content}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "invoice", "schema": SCHEMA}},
        "temperature": 0,
        "max_tokens": 128,
        "user": name.parts[0] if len(name.parts) > 1 else None,
    }
    return {"custom_id": name.as_posix(), "method": "POST", "url": "/v1/chat/completions", "body": body}


def main(folder: Path) -> None:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".pdf", ".tif", ".tiff"))
    invoices = [path for path in paths if path.is_file() and not path.name.startswith(".")]
    if not invoices:
        sys.exit(f"There is no PDF or TIFF in {folder}.")
    for path in invoices:
        print(json.dumps(request(folder, path)))


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
