"""The drawings of `--plot`. Import this on use, as matplotlib is optional."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ValueError("--plot needs matplotlib; run `pip install matplotlib`") from error
