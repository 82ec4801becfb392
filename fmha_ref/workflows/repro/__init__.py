"""A gallery of real upstream bugs. Each is two small cases, made from the same switches that a user has."""
