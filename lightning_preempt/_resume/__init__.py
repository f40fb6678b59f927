"""Capturing and restoring a fit in progress. The only code that touches Lightning's private API."""
