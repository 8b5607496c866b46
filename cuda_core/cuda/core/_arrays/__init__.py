"""Layouts, dtypes, and arrays of any library: reading them, ordering with their streams, and exporting ours."""
