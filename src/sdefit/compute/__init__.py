"""Arrays, blocks, threads, executors and devices; progress, limits and safe writing."""
