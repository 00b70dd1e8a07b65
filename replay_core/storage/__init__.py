"""Items as rows of bytes: where rows live, how fields lie in them, how they travel, and how batches are read."""
