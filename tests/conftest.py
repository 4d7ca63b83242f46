import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
_CACHE = tempfile.TemporaryDirectory()
os.environ["TFTRT_CACHE_DIR"] = _CACHE.name
