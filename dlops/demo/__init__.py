"""The two small models of `dlops demo`. They use dlops and NumPy, and no framework."""
