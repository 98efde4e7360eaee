"""The terms that learned functions are sums of, and their features."""
