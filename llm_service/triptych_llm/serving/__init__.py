"""What each call does: chat, speech and capacity."""
