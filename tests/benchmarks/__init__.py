"""A package, because pysbd installs another of this name, which would hide a plain folder."""
