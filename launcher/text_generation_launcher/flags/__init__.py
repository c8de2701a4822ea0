"""Reads the command line and the environment into the flags that the launcher acts on."""
