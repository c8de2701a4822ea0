"""What all routes share: from parsed fields to a running request, and back to a response."""
