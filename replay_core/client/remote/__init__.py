"""A client's side of one server. It imports neither the server nor the engine."""
