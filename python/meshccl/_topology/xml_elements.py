"""Finds the <system> element amid other text, and parses it into elements that know their lines."""

import contextlib
import dataclasses
import re
from xml.parsers import expat

from meshccl._topology.text import FileError, line_at, shortened

MOST_DEPTH = 32
MOST_ELEMENTS = 16384

_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_ROOT = re.compile(r"<system(?=[\s>/]|\Z)")
_SIGN_OF_XML = re.compile(r"<system\s+version|<system>\s*<|<cpu\s|<pci\s")
_ADVICE = "copy the whole file again, or write a new one with NCCL_TOPO_DUMP_FILE"


@dataclasses.dataclass(frozen=True)
class Element:
    tag: str
    attributes: dict[str, str]
    line: int
    children: list["Element"] = dataclasses.field(default_factory=list)

    def all(self, tag: str) -> list["Element"]:
        return [child for child in self.children if child.tag == tag]

    def text(self, name: str) -> str:
        return self.attributes.get(name, "").strip()

    def integer(self, name: str, default: int) -> int:
        text = self.text(name).lower()
        if not text:
            return default
        if not re.fullmatch(r"-?[0-9]{1,9}|0x[0-9a-f]{1,7}", text):
            raise self.bad(name, "a whole number")
        return int(text, 16 if text.startswith("0x") else 10)

    def bad(self, name: str, expected: str) -> FileError:
        found = f'{name}="{shortened(self.text(name))}"' if self.text(name) else f"no {name}"
        return FileError(f"<{self.tag}> has {found}; write {expected}", self.line)


class _RootClosed(Exception):
    """Stops the parser before whatever text follows."""


class _TreeParser:
    def __init__(self) -> None:
        self.document = Element("", {}, 0)
        self._open = [self.document]
        self._count = 0
        self._expat = expat.ParserCreate()
        self._expat.StartElementHandler = self._start
        self._expat.EndElementHandler = self._end

    def parse(self, text: str) -> None:
        try:
            with contextlib.suppress(_RootClosed):
                self._expat.Parse(text, True)
        except expat.ExpatError as error:
            raise FileError(f"{self._cause_of(error)}; {_ADVICE}", error.lineno) from None

    def _cause_of(self, error: expat.ExpatError) -> str:
        cause, inner = expat.ErrorString(error.code), self._open[-1]
        if cause == expat.errors.XML_ERROR_NO_ELEMENTS:
            cause = "it ends too soon"
        within = f" within the <{shortened(inner.tag)}> of line {inner.line}" if inner.tag else ""
        return f"the XML is broken{within}: {cause}"

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        element = Element(tag, attributes, self._expat.CurrentLineNumber)
        self._count += 1
        if len(self._open) > MOST_DEPTH:
            message = f"elements nest deeper than the limit of {MOST_DEPTH}; check that each ends"
            raise FileError(message, element.line)
        if self._count > MOST_ELEMENTS:
            message = f"there are more elements than the limit of {MOST_ELEMENTS}; keep one host's"
            raise FileError(message, element.line)
        self._open[-1].children.append(element)
        self._open.append(element)

    def _end(self, _tag: str) -> None:
        self._open.pop()
        if len(self._open) == 1:
            raise _RootClosed


def is_in(text: str) -> bool:
    return _SIGN_OF_XML.search(text) is not None


def parse(text: str) -> Element:
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    if declaration := re.search("<!(DOCTYPE|ENTITY)", text):
        message = f"a topology may have no {declaration[1]} declaration; remove it"
        raise FileError(message, line_at(text, declaration.start()))
    root = _ROOT.search(text)
    if root is None:
        sign = _SIGN_OF_XML.search(text)
        line = line_at(text, sign.start() if sign else 0)
        raise FileError(f"the XML does not start with <system>; {_ADVICE}", line)
    if second := _ROOT.search(text, root.end()):
        message = "a second <system> starts here; keep one to a file"
        raise FileError(message, line_at(text, second.start()))
    parser = _TreeParser()
    parser.parse("\n" * text.count("\n", 0, root.start()) + text[root.start() :])
    return parser.document.children[0]
