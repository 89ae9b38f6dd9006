"""Prints each invoice's fields as a line of JSON, from the results of the requests that invoice_requests.py wrote.

python examples/invoice_fields.py results.jsonl
"""

import json
import sys
from typing import Any


def fields(result: dict[str, Any]) -> dict[str, Any]:
    if result["error"]:
        return {"error": result["error"]["message"]}
    (choice,) = result["response"]["body"]["choices"]
    if choice["finish_reason"] == "length":
        return {"error": "The answer was cut off. Raise max_tokens."}
    return json.loads(choice["message"]["content"])


def main(path: str) -> None:
    with open(path, encoding="utf-8") as file:
        invoices = [{"file": result["custom_id"]} | fields(result) for result in map(json.loads, file)]
    for invoice in sorted(invoices, key=lambda each: each["file"] or ""):
        print(json.dumps(invoice))


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
