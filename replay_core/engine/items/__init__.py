"""Tables of items, each of which has a head blob. `steps/` has the other kind of contents."""
