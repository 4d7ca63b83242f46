"""The exceptions that the package raises on purpose."""


class TftrtError(Exception):
    """A problem that the user can act on. The command prints it without a traceback."""


class InvalidModel(TftrtError, ValueError):
    """The model cannot be read, or its graph is malformed or past a limit."""


class InvalidOption(TftrtError, ValueError):
    """An option or a sample does not fit the model."""


class BuildError(TftrtError):
    """TensorRT made no plan. The message is in TensorRT's own words."""

    def __init__(self, message: str, onnx_nodes: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.onnx_nodes = onnx_nodes


class Unsupported(Exception):
    """A lowering rule refuses a node. The message is the reason that the user reads."""


class Fallback(Exception):
    """An engine declines one call, which the native segment then serves."""
