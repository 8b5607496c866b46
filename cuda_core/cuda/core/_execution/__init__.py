"""Where work runs: devices, contexts, streams and events."""
