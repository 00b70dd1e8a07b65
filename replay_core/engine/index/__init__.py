"""A table's slots, and the indexes that find and choose among them."""
