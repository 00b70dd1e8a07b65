"""The service over a wire: the protocol, the server, and the connection that a client holds."""
