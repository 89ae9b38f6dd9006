"""Where later prompts are likely to part from this one.

Attention to everything can resume at any block. A window or a recurrent state can resume only where something was
kept for that, and keeping it everywhere would push all else out of the prefix cache.
"""

from triptych_llm.scheduler.sequence import Sequence

REWRITTEN_TOKENS = 8
"""A template may write this many of a prompt's last tokens differently in the next turn, as Qwen's do `<think>`."""

LEAST_GAIN_BLOCKS = 4
"""A guess must save this much, since a snapshot costs a slot and a step."""

_QUESTION_TOKENS = 128  # A long text is often asked about again, with no more than this changed at its end.


def snapshot_points(points: list[int], hit: int, block_size: int) -> list[int]:
    """Where a recurrent state is kept for those branch points: at the last block boundary before each. Ascending."""
    return sorted(each for each in {point - point % block_size for point in points} if each > hit)


def branch_points(sequence: Sequence, hit: int, seen: int, block_size: int) -> list[int]:
    """For a sequence that starts at `hit`, though earlier prompts were the same up to `seen`. Ascending."""
    end = sequence.num_prompt_tokens - REWRITTEN_TOKENS
    items = sequence.encoder_inputs.items
    media_end = items[-1].token_indices[-1] + 1 if items else 0
    points = {hit, media_end}
    if seen > hit + block_size:
        points.add(seen)
    least_gain = LEAST_GAIN_BLOCKS * block_size
    if hit + least_gain <= sequence.first_message_end <= end - 2 * block_size:  # As a system prompt does.
        points.add(sequence.first_message_end)
    if max(points) + 2 * least_gain <= end - _QUESTION_TOKENS:
        points.add(end - _QUESTION_TOKENS)
    return sorted(point for point in {*points, end} if point > 0)
