"""Converts other tools' files into logs."""
