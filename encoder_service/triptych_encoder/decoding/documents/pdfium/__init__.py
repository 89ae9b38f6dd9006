"""What runs in the PDF processes. It imports only pypdfium2 and the standard library, and the service none of it."""
