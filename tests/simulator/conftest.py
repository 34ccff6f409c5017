def pytest_ignore_collect(config):
    """These tests need the plugin, and so a process that does not interpret."""
    return None if config.getoption("chips", None) else True
