"""Tables of `Steps`: each env's rows in order, and the views that show them."""
