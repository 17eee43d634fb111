"""Writes a figure in the format that its file's name asks for."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure


def format_of(path: Path) -> str:
    name = path.suffix.removeprefix(".").lower() or "png"
    if name not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot draw a {path.suffix} file; give --plot a .png, .svg or .pdf")
    return name


def save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, format=format_of(path), dpi=130)
    except OSError as error:
        raise ValueError(
            f"cannot write {path} ({error.strerror}); give --plot another file"
        ) from error
