"""Reads the pages of PDFs and TIFFs. The PDF processes import this package, so it imports nothing itself."""
