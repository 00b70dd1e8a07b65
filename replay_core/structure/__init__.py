"""What an item looks like: its nesting, its fields, and how arrays of any framework become NumPy's."""
