"""The fixtures of the ordinary tests. Run one folder or the other, since both cannot load them."""

pytest_plugins = ["tests.conftest"]
