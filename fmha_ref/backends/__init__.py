"""The ways to run a problem, behind one interface."""
