from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if "wide" not in config.getoption("-m"):
        items[:] = [item for item in items if not item.get_closest_marker("wide")]
