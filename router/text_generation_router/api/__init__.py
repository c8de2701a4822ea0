"""The public routes: each sub-package is a thin dialect over the frontend's one request type."""
