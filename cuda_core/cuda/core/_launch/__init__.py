"""Launch configurations, argument packing and `launch`."""
