"""What clients and services say to each other: the call types, and their form on a connection."""
