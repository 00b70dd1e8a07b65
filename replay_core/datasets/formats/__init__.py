"""A module for each file format. Each imports its library on first use."""
