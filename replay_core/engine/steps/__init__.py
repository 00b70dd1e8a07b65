"""Tables of `Steps`: each env's steps in order, and views that are cut from them at each draw."""
