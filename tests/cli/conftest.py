from tests.artifacts.conftest import cache, cli, get, new_server, sample, server  # noqa: F401
