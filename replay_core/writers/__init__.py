"""Writers turn steps into items that share rows, and send them in the background."""
