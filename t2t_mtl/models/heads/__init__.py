"""What one task adds to the shared encoder."""
