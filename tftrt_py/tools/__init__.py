"""What the commands do besides converting. Each tool returns a report with `str()` and `to_dict()`."""
