"""Array layouts, and the protocols through which libraries share arrays."""
