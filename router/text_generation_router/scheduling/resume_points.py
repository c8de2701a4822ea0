"""Where a later prompt is likely to leave this one.

A sequence can start from cached blocks only where its recurrent layers have a snapshot, and its windowed
layers their window. Those are too large to keep everywhere.
"""

# Before a prompt's end. The first allows for a chat template that writes the start of the model's turn anew
# once the turn is over, and the others for another question about the same text.
_DISTANCES = (8, 64, 512, 4096, 32768)
_LEAST_BRANCH_BLOCKS = 2


def resume_points(prompt: int, start: int, matched: int, block_tokens: int) -> set[int]:
    """Block edges of a prompt that is computed from `start`, though the cache has `matched` tokens of it."""
    points = set()
    for distance in _DISTANCES:
        point = (prompt - distance) // block_tokens * block_tokens
        if point - start >= distance:  # so it would save more than it leaves to do
            points.add(point)
    if matched - start >= _LEAST_BRANCH_BLOCKS * block_tokens:  # two prompts part here, so a third may
        points.add(matched)
    return points
