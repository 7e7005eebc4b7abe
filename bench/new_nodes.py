"""`embed(start=...)` with a tenth more nodes, against the run that it starts from.

python bench/new_nodes.py hierarchy EDGES.tsv [--new leaves|inner|any] [--space H5]
python bench/new_nodes.py distances EDGES.tsv [--space H6,S4]
python bench/new_nodes.py triples TRAIN.tsv TEST.tsv [--entities 5000]

Some nodes are taken out, the rest is embedded, and then they come back. The first run has neither a
flat baseline nor trials, and has fewer nodes, so a full run takes longer than it does. `--anew`
also embeds the whole graph from nothing. The files have no header, and tabs between their cells.
"""

import argparse
import json
import time

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

import fmgnn_fast

NEW_SHARE = 1 / 11  # of the grown graph


def read(path: str) -> np.ndarray:
    return np.loadtxt(path, str, comments=None, delimiter="\t")


def matrix_of(ends: np.ndarray, values: np.ndarray | None = None) -> sparse.csr_array:
    values, count = np.ones(len(ends)) if values is None else values, ends.max() + 1
    return sparse.csr_array((values, tuple(ends.T.astype(np.int32))), shape=(count, count))


def younger_hierarchy(links: np.ndarray, kind: str, random: np.random.Generator) -> np.ndarray:
    """Takes nodes out. The children of an inner node pass to its parents."""
    parents = matrix_of(links)
    is_inner, has_parent = parents.sum(0) > 0, parents.sum(1) > 0
    pool = np.flatnonzero(has_parent & {"leaves": ~is_inner, "inner": is_inner, "any": True}[kind])
    is_new = np.zeros(len(is_inner))
    is_new[random.choice(pool, round(NEW_SHARE * len(is_new)), replace=False)] = 1
    old, new = sparse.diags_array(1 - is_new), sparse.diags_array(is_new)
    kept = old @ parents
    while (through := kept @ new).count_nonzero():
        kept = kept @ old + through @ parents
    return np.stack(kept.nonzero(), 1)


def younger_graph(ends: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Takes out leaves of a random spanning tree, so that the rest stays connected."""
    tree = csgraph.minimum_spanning_tree(matrix_of(ends, 1 + random.random(len(ends))))
    degrees = np.bincount(np.hstack(tree.nonzero()))
    new = random.choice(np.flatnonzero(degrees == 1), round(NEW_SHARE * len(degrees)), False)
    return ends[~np.isin(ends, new).any(1)]


def among(triples: np.ndarray, entities: np.ndarray) -> np.ndarray:
    return triples[np.isin(triples[:, ::2], entities).all(1)]


def graphs(arguments: argparse.Namespace) -> tuple[dict, dict]:
    """Returns the arguments of `embed` for the younger graph, and for the grown one."""
    random, (first, *others) = np.random.default_rng(arguments.seed), map(read, arguments.files)
    names, ends = np.unique(first[:, [0, -1]], return_inverse=True)
    ends = ends.reshape(-1, 2)
    if arguments.kind == "triples":  # the entities that a search from the busiest one meets first
        busiest = np.bincount(ends.ravel()).argmax()
        met = csgraph.breadth_first_order(matrix_of(ends), busiest, False, False)
        grown = among(first, names[met[: arguments.entities]])
        entities = random.permutation(np.unique(grown[:, ::2]))
        younger = among(grown, entities[round(NEW_SHARE * len(entities)) :])
        return tuple(
            {"triples": x.tolist(), "test": among(others[0], x[:, ::2]).tolist()}
            for x in (younger, grown)
        )
    if arguments.kind == "hierarchy":
        younger = younger_hierarchy(ends, arguments.new, random)
    else:
        younger = younger_graph(ends, random)
    return tuple({"edges": names[x].tolist(), "preserve": arguments.kind} for x in (younger, ends))


def timed(name: str, **options: object) -> tuple[object, float]:
    began = time.perf_counter()
    found = fmgnn_fast.embed(**options, baseline=False, held_out=False)
    seconds, scores = time.perf_counter() - began, found.scores.get("test") or found.scores
    key = next(key for key in ("map", "distortion", "mrr") if key in scores)
    apart = scores.get("new") or {}
    figures = {key: scores[key], f"{key} of the new": apart.get(key), "seconds": seconds}
    print(name, json.dumps({key: round(x, 4) for key, x in figures.items() if x is not None}))
    return found, seconds


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=["hierarchy", "distances", "triples"])
    parser.add_argument("files", nargs="+")
    parser.add_argument("--new", choices=["leaves", "inner", "any"], default="leaves")
    parser.add_argument("--entities", type=int, help="take so many entities, and not all")
    parser.add_argument("--space", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--move-old", action="store_true", help="also run with move_old=True")
    parser.add_argument("--anew", action="store_true")
    arguments = parser.parse_args(words)
    younger, grown = graphs(arguments)
    fmgnn_fast.embed(triples=[("a", "b", "c")], epochs=1)  # the imports are not timed
    old, of_old = timed("old", **younger, space=arguments.space)
    seconds = timed("grown", **grown, start=old)[1]
    print(f"The new nodes took {seconds / of_old:.2f} of the old run's time.")
    if arguments.move_old:
        timed("moved on", **grown, start=old, move_old=True)
    if arguments.anew:
        timed("anew", **grown, space=old.scores["space"])


if __name__ == "__main__":
    main()
