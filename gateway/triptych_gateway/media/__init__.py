"""Media URLs to bytes: data URLs, local files and downloads, within size limits and the rules on hosts."""
