"""`legal`: whether another order of the atomic adds gives the bits that differ from the model's."""
