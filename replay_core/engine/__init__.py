"""Tables and the rules that govern them. The engine knows nothing of transports."""
