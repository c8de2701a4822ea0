"""The vision half of a vision-language model. Rank 0 runs it, beside the steps."""
