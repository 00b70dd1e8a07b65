from tests.compat.servers import other, server_process  # noqa: F401
