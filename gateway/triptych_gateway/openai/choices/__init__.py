"""What chat and text completions share: most request fields, and a reply that is a list of choices."""
