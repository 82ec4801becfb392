"""For users' test suites: a pytest plugin and hypothesis strategies (docs/gate-your-changes.md)."""
