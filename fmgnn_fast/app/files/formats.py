"""Graph files that are no plain tables, and say by their first lines what they are."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TextIO

import scipy

KONECT = re.compile(r"%\s*(bip|a?sym)\b")  # `bip` numbers each of two sides from 1
_REFUSED = {
    "GraphML": r"(?s)<.*<graphml|<graphml",
    "GEXF": r"(?s)<.*<gexf|<gexf",
    "XML or HTML": r"(?i)<(\?xml|!doctype|html)",
    "GML": r"((#|Creator |Version ).*\s+)*graph\s*\[",
    "Pajek": r"(?i)\*(vertices|network)\s",
    "DOT": r"(strict )?(di)?graph\b[^,;\t\n]*\s*\{\s",
    "JSON": r'(\[\s*)?\{\s*"[^"]*"\s*:',
}
# networkx writes two nodes, each a word or a tuple, and then a dictionary of the edge's attributes.
_EDGE = re.compile(r"""(\(.*?\)|.+?)([ ,;|\t])(\(.*?\)|(?:(?!\2).)+)\2\{(['"].*)?\}\s*""")
_ATTRIBUTE = re.compile(r"""['"]([^'"]+)['"]: ?(?:np\.\w+\()?['"]?([^,'")]*)""")


class Converted(NamedTuple):
    format: str
    columns: list[str]
    rows: Iterable[Iterable[object]]
    has_sides: bool = False


def convert(path: Path, lines: list[str], text: TextIO, first_id: int) -> Converted | None:
    """The edges of a file that begins with `lines`, or None if it is a table already."""
    top = "\n".join(line[:2000] for line in lines).lstrip()
    for name, start in _REFUSED.items():
        if re.match(start, top):
            raise ValueError(
                f"{path} is a file of {name}, and not a table. Save a row for each edge, as "
                "networkx's write_edgelist or Gephi's export of a spreadsheet does"
            )
    if re.match("%+matrixmarket", top.lower()):
        return _matrix(path, text, first_id)
    edges = [_edge(line) for line in lines if line.lstrip()[:1] not in "#%"]
    if not edges or not all(edges):
        return None
    columns = [*{key: None for edge in edges for key in edge}]
    found = (_edge(line) or {"source": line.strip()} for line in text)
    return Converted("networkx", columns, ([edge.get(key) for key in columns] for edge in found))


def _edge(line: str) -> dict[str, str]:
    match = line.rstrip().endswith("}") and _EDGE.fullmatch(line)
    if not match or (match[2] in match[1] and not match[1].startswith("(")):
        return {}
    ends = {"source": match[1], "target": match[3]}
    return ends | dict(_ATTRIBUTE.findall(match[4] or "")) | ends


def _matrix(path: Path, text: TextIO, first_id: int) -> Converted:
    try:
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(f"{text.read()}\n".encode())))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"cannot read {path} as Matrix Market: {error}") from error
    matrix.eliminate_zeros()
    rows = zip(matrix.row + first_id, matrix.col + first_id, matrix.data, strict=True)
    is_square = matrix.shape[0] == matrix.shape[1]
    return Converted("Matrix Market", ["source", "target", "weight"], rows, not is_square)
