"""Iterators of batches that are fresh when they are handed over, however far they have read ahead."""
