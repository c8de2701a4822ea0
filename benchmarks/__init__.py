"""Measurements through the real launcher. Only ratios from one run mean much."""
