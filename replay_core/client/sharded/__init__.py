"""Several servers as one service."""
