"""Verifies the stored logs, indexes and archive files, and repairs them where possible."""
