"""Items as blobs of bytes: where blobs live, how fields lie in them, how they travel, and how batches are read."""
