"""Draws that take items away, and the ways in which those come back: leases and hand-overs."""
