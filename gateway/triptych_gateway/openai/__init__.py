"""OpenAI's wire formats, one folder for each API. Nothing here calls an LLM service.

Within a folder, `schema` is the request's JSON, `translate` turns it into protobuf, and `reply` turns the service's
events back into JSON. `choices` holds what chat and text completions share.
"""
