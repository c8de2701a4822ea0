"""Which tokens each step computes, and in which KV blocks and state slots. It works on ints alone."""
