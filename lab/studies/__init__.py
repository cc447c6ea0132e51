"""Blind studies with human participants."""
