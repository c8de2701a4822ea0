"""Images, from a URL in a request to the rows of a step. Rank 0 alone looks into their files."""
