"""When two spellings mean the same: of a column's name, and of a category or a label."""

import re
import reprlib
import unicodedata
from collections.abc import Sequence

SPLITS = ("train", "val", "test")
NO_LABEL = -1  # the class of a node that has none
MISSING = {"na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n", "?", "-", "."}
# A spreadsheet runs a cell that begins so, and an apostrophe in front guards it. Text that already
# has apostrophes there gets one more, so that no two ids become one.
FORMULA = r"'*(\s*[=+\-@]|[\t\r])"

# What the `stem` of a column's name says of the two ends of an edge.
ENDS = (("source", "target"), ("src", "dst"), ("from", "to"))
SIDES = (
    "user|customer|buyer|reviewer",
    "item|product|movie|film|book|song|track|artist|business|asin|isbn",
)
TRIPLE = (
    "head(entity)?|subj(ect)?|source|src|from|e(ntity)?1|[hs]",
    "rel(ation(ship)?)?(type|label)?|pred(icate)?|property|(edge)?(type|label)|[rp]",
    "tail(entity)?|obj(ect)?|target|dst|to|e(ntity)?2|[to]",
)
CHILD = "child(ren)?|hyponym|narrower|descendant|employee|subordinate|sub(?=class|type|categ)"
PARENT = (
    "(?<!trans)parent|hypernym|broader|ancestor|manager|supervisor|boss|super(?=class|type|categ)"
    "|^(isa|reportsto|subclassof|childof)$"
)

_EXCERPT = reprlib.Repr()
_EXCERPT.maxstring = 60
excerpt = _EXCERPT.repr  # of a user's text, for a message


def category(text: str) -> str:
    """Returns the form in which two categories or labels are compared.

    It is `_plain`, without a final stop, the apostrophe that guards a formula, or the `.0` that
    pandas gives a whole number.
    """
    return re.sub(rf"^'(?={FORMULA})|^(-?\d+)\.0$|(?<=\w)\.$", r"\2", _plain(text))


def column(name: str) -> str:
    """Returns the form in which two names of columns are compared: `# Node-ID` is `nodeid`."""
    return re.sub(r"^[#% ]+|(?<=[^\W\d_])[ _.-]+(?=[^\W\d_])", "", _plain(name))


def stem(name: str) -> str:
    """Returns what `source_id`, `id_source` and `SourceNodeId` have in common."""
    return re.sub("^(id|node)+|(node|vertex|id)+$", "", column(name))


def find_pair(header: Sequence[str], roles: Sequence[str]) -> list[int] | None:
    """The column of each role, if both have one. The shortest name wins: `to` beats `to_id`."""
    places = sorted(range(len(header)), key=lambda i: len(header[i]))
    found = [[i for i in places if re.fullmatch(role, stem(header[i]))] for role in roles]
    return [first for first, *_ in found] if all(found) else None


def find_triple(header: Sequence[str]) -> list[int] | None:
    """The columns of the head, the relation and the tail, if all three have a usual name."""
    return find_pair(header, [f"({role})(name)?" for role in TRIPLE])


def order_of_triple(header: Sequence[str]) -> list[int] | None:
    """As `find_triple`, for a row that surely is a header. Beside two ends, any name will do."""
    ends = find_pair(header, [f"({role})(name)?" for role in TRIPLE[::2]])
    return [ends[0], 3 - sum(ends), ends[1]] if ends and len(header) == 3 else find_triple(header)


def _plain(text: str) -> str:
    """Returns a text that is the same for any letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
