"""The native modules, from several threads at once, under ThreadSanitizer."""
