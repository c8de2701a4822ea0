"""The two libraries that compute masks, each behind a `Cursor`."""
