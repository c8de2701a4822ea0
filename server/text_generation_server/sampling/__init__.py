"""A request's sampling state, and the parts from which the chooser in `utils` is built."""
