"""Agents of Acme and TF-Agents, as PyPI has them. They need the older stack that `agents.mk` sets up."""
