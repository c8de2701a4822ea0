"""The OpenAPI description of the public routes, and the page that shows it."""
