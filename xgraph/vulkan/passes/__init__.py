"""From primitives to levels of dispatches."""
