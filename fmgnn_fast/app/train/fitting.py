"""`fit`, and the steps of a graph's way through it: split, encode, build and train."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fmgnn_fast import limits
from fmgnn_fast.app.data.dataset import Dataset, as_dataset, divided, with_users, with_weight_unit
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.data.labels import Kinds
from fmgnn_fast.app.data.whole_graphs import Graphs, are_graphs, as_graphs
from fmgnn_fast.app.files import id_arrays
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.runs.run import Run
from fmgnn_fast.app.train import inference, linear_start, memory
from fmgnn_fast.app.train.best_epoch import Progress
from fmgnn_fast.app.train.defaults import recipe_for
from fmgnn_fast.app.train.graph_defaults import graph_recipe
from fmgnn_fast.app.train.graph_network import GraphNetwork
from fmgnn_fast.app.train.graph_task import GraphTask
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.model import Model
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.race import race
from fmgnn_fast.app.train.schedule import Schedule
from fmgnn_fast.app.train.scoring import Tally
from fmgnn_fast.app.train.settings import Settings, recipe
from fmgnn_fast.app.train.start import Start, model_in
from fmgnn_fast.app.train.tasks import TASKS, LinkTask, NodeTask, Task


def fit(
    data: Graphs,
    task: str = "node",
    *,
    directed: bool = False,
    users: int | None = None,
    label_kinds: Kinds = None,
    start: Model | str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    progress: bool = False,
    seeds: int = 1,
    check_memory: bool = True,
    **settings: Any,
) -> Model:
    """Trains a model on a graph or on many, and keeps the epoch that is best on validation.

    A setting that is not given is chosen from the graph. The test is scored once, at the end.

    In a script that `torchrun` starts, all processes call it with the same arguments. Each
    trains with only its share of a graph's nodes and edges, and all get the whole model.

    Args:
        data: has `edge_index [2, E]`, and any of `edge_weight [E]`, `x [N, F]` (a dense or sparse
            tensor, or a NumPy or SciPy array), `y`, and `train_mask`, `val_mask` and `test_mask`,
            `[N]` or `[N, splits]`. Without masks, a split is drawn. Without `x`, a vector is
            learned for each node. `y [N]` holds classes as integers, or numbers as floats.
            `y [N, L]` holds a label in each column or, if all are 0 and 1, tags. A gap is NaN, or
            -1 among integers. For whole graphs, it is a data set of PyG or a list of `Data`, in
            which `y` and the masks have one row in each graph.
        task: `"node"` learns the labels of the nodes, `"graph"` those of whole graphs, and `"link"`
            the edges. For many graphs, `"graph"` goes without saying.
        directed: messages go only from source to target.
        users: makes the graph bipartite. So many nodes are users, and the later ones are items.
        label_kinds: says what `y` holds, where its dtype does not: `"classes"`, `"numbers"` or
            `"tags"`. A list has a kind for each column, and a dict also names them.
        start: a model, or its folder, whose weights and settings the run goes on from. The graph
            may have new nodes, numbered after the old ones, and new classes. Nothing that this
            model was trained or chosen on is tested.
        out: a folder for checkpoints and, at the end, the model.
        resume: go on from the checkpoint in `out`, if there is one.
        device: by default a GPU if there is one.
        progress: show a bar on standard error.
        seeds: the number of runs on each split of the masks. The model that is best on validation
            is kept. Folds leave nothing to validate on: the first model is then kept, with the
            runs' mean test score.
        check_memory: refuse a run that is estimated not to fit in the free memory.
        **settings: any in docs/training.md, such as `model`, `hidden`, `epochs` and `batch_size`.

    Returns:
        The trained model, with its scores.

    Examples:
        >>> import fmgnn_fast
        >>> from torch_geometric.datasets import KarateClub
        >>> data = KarateClub()[0]
        >>> model = fmgnn_fast.fit(data, "node", epochs=30)
        >>> classes, confidence = model.predict(data)
        >>> (classes == data.y)[data.train_mask].tolist()
        [True, True, True, True]
    """
    run = Run(Model, out, resume, device, progress, is_shared=True)
    with run.division.watching():
        old = None if start is None else model_in(start, run.division)
    if old is not None:
        settings = {"model": old.settings["model"]} | settings
        directed = directed or old.trained_on.directed
        users = getattr(data, "users", old.trained_on.users) if users is None else users
    recipe(settings)  # a bad setting is named before any work on the graph
    if task == "node" and are_graphs(data):
        task = "graph"
    if task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(TASKS)}, got {task!r}")
    seeds = limits.as_count("seeds", seeds)

    with run.division.watching():
        graph = read(data, task, directed, users, label_kinds, division_for(task))
        graph.division.check_same(
            "data or settings", lambda: (_outline(graph), task, recipe(settings))
        )
        going_on = Start(old, graph, task, settings) if old else None
        model = _fit(
            going_on.graph if going_on else graph,
            task,
            settings,
            seeds,
            going_on,
            run,
            check_memory,
        )
        if not isinstance(data, Dataset) or data.division.is_alone:
            for network in model.networks:
                network.join_vectors()
    return model


def division_for(task: str) -> Division:
    """The processes divide a graph whose nodes or links they learn, but not many whole graphs."""
    return ALONE if task == "graph" else Division.among_all()


def _outline(graph: Dataset) -> tuple[int, int | None, str]:
    """Describes what every process holds whole, such as masks that a script drew without a seed."""
    arrays = [*graph.masks.values(), *(label.values for label in graph.every_label)]
    return graph.num_nodes, graph.num_features, id_arrays.digest(arrays)


def _fit(
    graph: Dataset,
    task: str,
    settings: dict[str, Any],
    seeds: int,
    going_on: Start | None,
    run: Run[Model],
    check_memory: bool,
) -> Model:
    seeds *= max(graph.num_splits, 1)
    with run:
        first = (
            graph_recipe(graph, settings) if task == "graph" else recipe_for(graph, task, settings)
        )
        schedule = Schedule(first, seeds)
        if finished := schedule.begin(run, graph, task):
            return finished
        graph = with_weight_unit(graph, schedule.recipe[-1].weight_unit)
        tally = Tally(graph, run)
        entrant = partial(_entrant, task, run.device, check_memory)
        # Each seed, each fold and each part of a hybrid has a network of its own.
        for planned in schedule.stages(*tally.counts()):
            stage = tally.with_form(planned, partial(race, data=graph, prepare=entrant, run=run))
            if check_memory:
                memory.check(graph, task, stage.settings, run.device)
            examples = split(graph, task, stage.settings, run.device, stage.fold)
            scaling = encode(examples, stage.settings, tally.parts_for(stage))
            if going_on:
                scaling = going_on.network_for(stage.settings).scaling
                going_on.keep_scales(examples, stage.settings)
            learner = build(examples, scaling, stage.settings, run.device)
            if going_on:
                going_on.load_into(learner.network, examples)
            reached = train(learner, stage.title, run, tally)
            tally.score(stage, learner, reached)
            del examples, learner  # their memory is for the next network
        model = tally.kept_model()
        if going_on and model._history:
            model._history = model._history.joined(going_on.history)
        return run.finish(model)


def read(
    data: Graphs,
    task: str,
    directed: bool,
    users: int | None,
    kinds: Kinds = None,
    division: Division = ALONE,
) -> Dataset:
    """Checks the graph, and brings it into the form that training holds."""
    if task == "graph":
        if users is not None:
            raise ValueError("users is for one bipartite graph, and not for whole graphs")
        return as_graphs(data, directed, with_labels=True, kinds=kinds)
    graph = divided(as_dataset(data, directed, task != "link", kinds, division), division)
    return graph if users is None else with_users(graph, users)


def split(
    graph: Dataset,
    task: str,
    settings: Settings,
    device: torch.device,
    fold: int | None = None,
    seed: int | None = None,
) -> Task:
    """Deals the labels or links out to training, validation and the test.

    The split depends on `seed` alone, which is that of the settings unless it is given.
    """
    kind = (
        LinkTask
        if task == "link"
        else partial(GraphTask if task == "graph" else NodeTask, fold=fold)
    )
    place = torch.device("cpu") if settings.batch_size else device  # batches are made on the host
    return kind(graph, settings, settings.seed if seed is None else seed, place)


def encode(examples: Task, settings: Settings, parts: Sequence[Network] = ()) -> Scaling:
    """Fits the scaling of the features. A hybrid's features are the embeddings of its `parts`."""
    graph = examples.data = inference.with_embeddings(examples.data, parts)
    return Scaling("none", {}) if graph.x is None else Scaling.fitted(settings.scaling, graph)


def build(examples: Task, scaling: Scaling, settings: Settings, device: torch.device) -> Learner:
    """Draws the first weights, and gives the network its optimisers."""
    generator = torch.Generator().manual_seed(settings.seed)
    kind = GraphNetwork if isinstance(examples, GraphTask) else Network
    network = kind.untrained(settings, scaling, examples.data, examples.classes, generator)
    examples.data = network.with_input_hops(examples.data, learns_scales=True)
    if settings.axis_readout and isinstance(examples, NodeTask):
        linear_start.solve(network, examples)
    if isinstance(examples, GraphTask) and isinstance(network, GraphNetwork):
        examples.start_if_linear(network)
    return Learner(network.to(device), examples, generator)


def train(learner: Learner, title: str, run: Run[Model], tally: Tally) -> Progress:
    """Runs the epochs, from the checkpoint if there is one, and ends on the best one's weights."""
    loop = Loop(learner)
    tally.restore_loop(loop)
    total = learner.network.settings.epochs * loop.batches
    state = partial(tally.state, loop)
    run.take_steps(title, loop.run(), state, total=total, done=loop.steps, figures=loop.figures)
    learner.network.dropout.generator = None
    learner.optimizers.clear()  # their state is twice the learned vectors, and scoring needs room
    return loop.progress


def prepare(
    graph: Dataset,
    task: str,
    settings: Settings,
    device: torch.device,
    parts: Sequence[Network] = (),
    split_seed: int | None = None,
) -> Learner:
    """Splits, encodes and builds as `fit` does, for an experiment that runs its own `Loop`."""
    graph = divided(graph, division_for(task))
    examples = split(graph, task, settings, device, seed=split_seed)
    return build(examples, encode(examples, settings, parts), settings, device)


def _entrant(
    task: str, device: torch.device, check_memory: bool, graph: Dataset, settings: Settings
) -> Learner:
    """Prepares one form for a race."""
    if check_memory:
        memory.check(graph, task, settings, device)
    return prepare(graph, task, settings, device)
