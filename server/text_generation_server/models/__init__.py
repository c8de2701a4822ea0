"""Loading a model's slice and running it over a step."""
