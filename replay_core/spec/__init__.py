"""What users describe and get back: tables, selectors, limiters, item kinds, signatures, nests and batches."""
