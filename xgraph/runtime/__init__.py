"""`Session`, and what it asks of a device."""
