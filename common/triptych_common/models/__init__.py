"""What can be known about a model without torch: its files and its family."""
