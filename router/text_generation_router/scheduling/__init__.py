"""Which tokens each step computes, and in which KV blocks. It works on ints alone."""
