"""Whole jobs built from the layers below: seeded cases, goldens, the demo and the gallery of bugs."""
