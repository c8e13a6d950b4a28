"""The exceptions that xgraph raises."""


class Error(Exception):
    """A bad graph, file, input or device."""


class MissingAttribute(Error, AttributeError):
    """A value lacks something that a NumPy array has."""


class OpError(Error):
    """An op was given operands or attributes that it cannot take."""

    def __init__(self, op: str, cause: str, operands: str) -> None:
        super().__init__(op, cause, operands)
        self.op, self.cause, self.operands = op, cause, operands

    def __str__(self) -> str:
        return f"{self.op}({self.operands}): {self.cause}"
