"""The service behind an address: listeners, authentication, health checks and metrics."""
