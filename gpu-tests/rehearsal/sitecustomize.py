"""Python imports this as it starts. It is how a rehearsal reaches the shards that a launcher starts."""

import sys

if "text_generation_server" in sys.orig_argv:
    from cpu_as_gpu import stand_in

    stand_in()
