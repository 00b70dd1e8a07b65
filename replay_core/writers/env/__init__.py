"""The env writer: one call a step for a whole vector environment."""
