"""`fmgnn-fast embed`."""

from __future__ import annotations

import json
import logging
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fmgnn_fast.app.cli import _common, _files, _triples_report
from fmgnn_fast.app.files.layout import Layout
from fmgnn_fast.app.processes import ranks

_triples = partial(typer.Option, rich_help_panel="A knowledge graph, in place of --edges")
_space = partial(typer.Option, rich_help_panel="The space")
_start = partial(typer.Option, rich_help_panel="New nodes in an earlier embedding")
_run = partial(typer.Option, rich_help_panel="Runs and results")

_log = logging.getLogger("fmgnn_fast")


def embed(
    *,
    edges: Annotated[
        Path | None, typer.Option(help="A table with a row for each edge, as CSV, TSV or Parquet.")
    ] = None,
    preserve: Annotated[
        Literal["hierarchy", "distances"] | None,
        typer.Option(
            help="With hierarchy, each row is a child and its parent, and a node is placed closer "
            "to its ancestors than to other nodes. With distances, the lengths of shortest paths "
            "are kept, and --weight gives the edges' lengths."
        ),
    ] = None,
    triples: Annotated[
        Path | None, _triples(help="A table with a head, a relation and a tail in each row.")
    ] = None,
    valid: Annotated[
        Path | None, _triples(help="Triples for validation.", show_default="some are held out")
    ] = None,
    test: Annotated[Path | None, _triples(help="Triples that are only scored.")] = None,
    device: _common.Device = "auto",
    space: Annotated[
        str,
        _space(
            help="List hyperbolic (H), flat (E) and spherical (S) factors with their dimensions, "
            "as in H10 or H5,S5. With auto, several are tried. Curvatures are learned. "
            "Triples take one factor, H or E, with a fixed curvature."
        ),
    ] = "auto",
    dim: Annotated[
        int | None,
        _space(
            help="With --space auto, use this many dimensions.", show_default="10, for triples 32"
        ),
    ] = None,
    start: Annotated[
        Path | None,
        _start(
            help="Keep the space and the points of the embedding in this folder, and place only "
            "the nodes that it lacks. Give the whole grown graph."
        ),
    ] = None,
    move_old: Annotated[
        bool, _start("--move-old", help="After that, let all points move on from where they are.")
    ] = False,
    files: _files.FileOptions,
    relation: _files.Relation = None,
    epochs: Annotated[
        int | None,
        _run(help="Train for this many epochs.", show_default="fewer, the larger the graph"),
    ] = None,
    seed: Annotated[int, _run(help="The same seed gives the same points.")] = 0,
    baseline: Annotated[
        bool, _run(help="Also embed in flat space of the same dimension, and report both.")
    ] = True,
    held_out: Annotated[
        bool,
        _run(
            help="For a hierarchy, also train without some links, and report their ranks. For "
            "triples without --valid, hold some out in its place."
        ),
    ] = True,
    out: Annotated[
        Path | None, _run(help="Save checkpoints, and then the embedding, in this folder.")
    ] = None,
    resume: Annotated[bool, _run("--resume", help="Go on from the checkpoint in --out.")] = False,
    as_json: Annotated[bool, _run("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Embed a hierarchy, a graph's distances or a knowledge graph, and print how well it fits."""
    if resume and not out:
        _common.fail("--resume needs --out")
    if move_old and not start:
        _common.fail("--move-old needs --start")
    if triples and (edges or preserve):
        _common.fail("give --triples, or --edges and --preserve, but not both")
    if not triples and (valid or test or relation):
        _common.fail("--valid, --test and --relation need --triples")
    if not (triples or (edges and (preserve or start))):
        _common.fail("say what to embed: --edges with --preserve, or --triples")
    place, backend = _common.find_device(device)
    place = ranks.join(place)
    from fmgnn_fast.app.embed import edges as edge_lists
    from fmgnn_fast.app.embed.fitting import embed_edges
    from fmgnn_fast.app.embed.growth.start import open_start
    from fmgnn_fast.app.embed.result import Embedding
    from fmgnn_fast.app.embed.settings import Settings, TripleSettings
    from fmgnn_fast.app.embed.triples import sources
    from fmgnn_fast.app.embed.triples.fitting import embed_and_report, embed_triples
    from fmgnn_fast.app.embed.triples.result import TripleEmbedding
    from fmgnn_fast.app.runs.run import Run

    settings: dict[str, Any] = {"space": space, "dim": dim, "epochs": epochs, "seed": seed}
    settings |= {"baseline": baseline, "held_out": held_out}
    how: dict[str, Any] = {"out": out, "resume": resume, "device": place, "progress": True}

    # A wrong setting is refused before a long read.
    def run_on_triples() -> dict[str, Any]:
        if earlier := open_start(TripleEmbedding, start, move_old, out):
            settings["space"] = earlier.space(space, dim)
        checked, columns = TripleSettings(**settings), files.as_triple_columns(relation)
        run = Run(TripleEmbedding, **how, is_shared=not earlier)
        parts = sources.gather(triples, valid, test, columns, files.as_dialect(), run.division)
        if earlier:
            return embed_triples(parts, checked, run, earlier).scores
        return embed_and_report(parts, checked, run)

    def run_on_edges() -> dict[str, Any]:
        assert edges is not None
        kept: Any = preserve
        if earlier := open_start(Embedding, start, move_old, out):
            settings["space"], kept = earlier.space(space, dim), earlier.preserve(preserve)
        checked = Settings(preserve=kept, **settings)
        graph = edge_lists.read(edges, files.as_layout(Layout()), files.as_dialect(), kept)
        return embed_edges(graph, checked, Run(Embedding, **how), earlier).scores

    with ranks.watching():
        if triples and not start:
            report = run_on_triples()
        else:
            if ranks.count() > 1:
                _log.warning(
                    "Warning: only --triples without --start is divided among processes, so the "
                    "first works alone and the others wait. Leave out torchrun to use all cores."
                )
            report = ranks.from_first(run_on_triples if triples else run_on_edges)
    if not ranks.is_first():
        return
    if as_json:
        typer.echo(json.dumps(report | {"backend": backend, "device": str(place)}))
        return
    counted = ("entities", "relations", "triples") if triples else ("nodes", "edges")
    sizes = ", ".join(f"{report[name]:,} {name}" for name in counted)
    typer.echo(f"{triples or edges}: {sizes} (back end: {backend})")
    if start:
        _print_changes(report["start"], counted, start)
    if triples:
        _triples_report.print_report(report)
    else:
        print_scores = _print_hierarchy if report["preserve"] == "hierarchy" else _print_distances
        print_scores(report, held_out and not start)
        _print_verdict(report, chosen=space == "auto" and not start)
    typer.echo(f"Saved the embedding in {out}" if out else "Pass --out to keep the embedding.")


def _print_changes(changes: dict[str, Any], counted: tuple[str, ...], start: Path) -> None:
    new, gone = (
        ", ".join(f"{changes[f'{change}_{name}']:,} {name}" for name in counted)
        for change in ("new", "gone")
    )
    fate = "have moved on" if changes["moved_old"] else "are unchanged"
    typer.echo(f"New since {start}: {new}. Gone: {gone}. The old points {fate}.")


def _print_hierarchy(report: dict[str, Any], wants_held_out: bool) -> None:
    sample = report["scored_nodes"] < report["nodes"] - report["roots"]
    of = f", scored on {report['scored_nodes']:,} sampled nodes" * sample
    typer.echo(f"Reconstruction of the {report['pairs']:,} pairs that were trained on{of}:")
    _print_scores(report["space"], report, {"mean_rank": "mean rank", "map": "MAP"})
    if links := report["held_out"]:
        typer.echo(f"Finding the parents of {links['links']:,} leaves, held out from a second run:")
        _print_scores(report["space"], links, {"mean_rank": "mean rank", "mrr": "MRR"})
    elif wants_held_out:
        typer.echo("The hierarchy has too few leaves below its second level to hold links out.")


def _print_distances(report: dict[str, Any], _: bool) -> None:
    which = "pairs from sources that were not trained on" if report["sampled"] else "pairs"
    typer.echo(f"Mean of |distance / path length - 1| over {report['scored_pairs']:,} {which}:")
    titles = {"distortion": "distortion", "edge_distortion": "on the edges"}
    # A run that an earlier release began or finished has no score on the edges.
    scored = [report, *filter(None, [report["flat"]])]
    titles = {key: title for key, title in titles.items() if all(key in one for one in scored)}
    _print_scores(report["space"], report, titles)


def _print_scores(space: str, scores: dict[str, Any], titles: dict[str, str]) -> None:
    rows = {"flat baseline": scores["flat"]} if scores["flat"] else {}
    if "start" in scores:
        rows = {"the new nodes alone": scores["new"]} if scores["new"] else {}
        rows["the start, on its own graph"] = scores["start"]["before"]

    def cell(found: dict[str, float], key: str) -> str:
        return f"{found[key]:.{2 if key == 'mean_rank' else 4}f}" if key in found else ""

    cells = (
        [f"  {name}", *(cell(found, key) for key in titles)]
        for name, found in ({space: scores} | rows).items()
    )
    _common.print_table(["", *titles.values()], cells)


def _print_verdict(report: dict[str, Any], chosen: bool) -> None:
    if report["geometry"] == "flat":
        is_compared = chosen and report["flat"]
        typer.echo(
            "The graph is flat: curvature gains nothing here."
            if is_compared
            else "The space is flat."
        )
        return
    curvatures = ", ".join(f"{k:.3g}" for k in report["curvatures"])
    subject = "The geometry that fits best" if chosen else "The space"
    typer.echo(f"{subject} is {report['geometry']}: {report['space']}, with k = {curvatures}.")
    if (gain := report["gain_over_flat"]) is not None:
        error = "distortion" if report["preserve"] == "distances" else "error (1 - MAP)"
        side = "below" if gain >= 0 else "above"
        typer.echo(
            f"Its {error} is {abs(gain):.1%} {side} that of flat space in as many dimensions. "
            "Flat space catches up from about 50 dimensions."
        )
