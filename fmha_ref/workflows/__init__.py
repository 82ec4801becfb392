"""Whole jobs built from the layers below: seeded cases, goldens, sweeps, calibration and the gallery of bugs."""
