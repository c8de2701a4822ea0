"""What this machine offers: GPUs, cores, a port and a private folder."""
