"""The Responses API. A request is converted to a chat request, and nothing is stored."""
