"""The algorithms, one in each file. `base.py` has what they all do, and `loading.py` opens the config's."""
