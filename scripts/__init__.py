"""Checks and generators for the checkout. They are not installed."""
