"""The client, and the three kinds of service behind it: embedded, remote and sharded."""
