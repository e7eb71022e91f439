"""The schema of settings, and their composition from layers. Imports no torch."""
