"""Every device-specific function. Only `selection.py` tests the platform."""
