"""What `fmgnn-fast embed --triples` prints."""

from typing import Any

import typer

from fmgnn_fast.app.cli._common import print_table

_TITLES = {"mrr": "MRR", "hits_at_1": "Hits@1", "hits_at_3": "Hits@3", "hits_at_10": "Hits@10"}
_NOTES = {
    "with_unseen_entity": "of them have an entity that training lacks, and are scored too",
    "with_unseen_relation": "of them have a relation that training lacks, and are scored too",
    "repeats": "more rows repeat earlier triples, and are not scored",
}
_NO_GAIN = 0.005  # of the MRR. Two seeds differ by about half of this


def print_report(report: dict[str, Any]) -> None:
    valid, test = report["valid"], report["test"]
    if valid:
        _print_part(report["space"], valid, "held-out" if report["held_out"] else "validation")
    if test:
        _print_part(report["space"], test, "test")
    if not (scored := test or valid):
        typer.echo("No triple was held out, so there are no scores. Pass --valid or --test.")
    elif scored["flat"]:
        typer.echo(_verdict(scored["mrr"], scored["flat"]["mrr"], scored["frequency"]["mrr"]))


def _print_part(space: str, scores: dict[str, Any], name: str) -> None:
    typer.echo(f"Filtered ranks of both ends of {scores['triples']:,} {name} triples:")
    rows: dict[str, dict[str, float]] = {}
    for title, found in {space: scores, "flat twin": scores["flat"]}.items():
        if found:
            rows |= {title: found, f"{title}, without the count prior": found["without_prior"]}
    for key, which in ("new", "with a new name"), ("old", "with old names only"):
        if apart := scores.get(key):
            rows[f"{space}, the {apart['triples']:,} {which}"] = apart
    rows["the relation's commonest answers"] = scores["frequency"]
    cells = ([f"  {row}", *(f"{one[key]:.4f}" for key in _TITLES)] for row, one in rows.items())
    print_table(["", *_TITLES.values()], cells)
    for key, note in _NOTES.items():
        if scores[key]:
            typer.echo(f"  {scores[key]:,} {note}.")


def _verdict(curved: float, flat: float, frequency: float) -> str:
    if frequency >= max(curved, flat):
        return "Neither embedding beats the commonest answers here."
    if curved - flat >= _NO_GAIN:
        return f"Curvature gains {curved - flat:.3f} of MRR over the flat twin."
    if flat - curved >= _NO_GAIN:
        return "The flat twin does better here. To keep it, pass --space E and the dimension."
    return "The flat twin does as well: curvature gains nothing here."
