"""What is known of a model without torch: its files, and its family."""
