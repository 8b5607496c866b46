"""Where buffers come from: pools, pinned, managed and virtual memory."""
