"""The forms of FMGNN among which the defaults choose, and the rules that shortlist them.

- *plain* and *smooth* are the paper's layers, which mix a node with its neighbours by one number.
- *linear* amounts to the regressions that a run prints as its baselines.
- *deep* has a root term, skips and batch norm, for neighbours that differ.
- *sizes* is deep, but reads only degrees and numbers of words.
"""

import math
from typing import Any, NamedTuple

from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.features import usual_scaling
from fmgnn_fast.app.train.baselines import PENALTY
from fmgnn_fast.app.train.probes import Mix, Probes
from fmgnn_fast.app.train.settings import OWN_GRAPH, Settings
from fmgnn_fast.app.train.tasks import count_classes

Form = dict[str, Any]  # the settings in which it departs from `OWN_GRAPH`

LINEAR = "linear"
FEW_LABELS = 2000
LEAST_TO_COMPARE = 100  # validation labels; with fewer, a race holds out some training labels
OWN_FEATURES = 0.9  # the plain form's self weight where the graph misleads

_LEAST_FOR_DEEP = 200  # training labels
_LEAST_TO_SPARE, _MANY_A_CLASS = 400, 50  # of so many labels, some can be held out for any race
_WIDE, _DENSE = 32, 10  # in features, and in the mean degree
_SAMPLED_HOPS = 2  # a sample grows tenfold with each hop
# Input hops are for features that are so narrow, or else whose table has at most so many entries.
_INPUT_HOPS, _NARROW, _MOST_INPUTS = 3, 128, 2**32
_FEW_NEIGHBORS = 5  # a batch then has as many numbers with input hops as it has without
_NO_INPUT_HOPS: Form = {"input_hops": 0, "neighbors": Settings.neighbors}
_PATIENT_STEPS, _LEAST_PATIENCE = 500, 3  # with mini-batches; the latter counts epochs
_LEAST_GAIN = 0.15  # the share of the squared error that another self weight must save
_CERTAIN = 0.02  # a squared error, as a share of the labels' variance
# The linear form's readout costs the square of its outputs, for each node in each epoch.
_MOST_AXES, _MOST_READOUT_WORK = 512, 5 * 10**9

# One layer, which the graph smooths, and a loss on all the nodes.
_SMOOTH: Form = {
    "layers": 1,
    "self_weight": 0.15,
    "consistency": 1.0,
    "temperature": 0.8,
    "dropout": 0.5,
    "lr": 0.02,
}
_DEEP: Form = {
    "root_weight": True,
    "residual": True,
    "norm": "batch",
    "merge_manifolds": True,
    "mean_aggregation": True,
    "self_weight": 0.0,
    "input_dropout": 0.0,
}
_OWN, _TWO_HOPS, _SMOOTHED = Mix(0), Mix(2), Mix(2, _SMOOTH["self_weight"])
_OTHER_MIXES = Mix(1), _SMOOTHED, Mix(2, 0.3), Mix(2, 0.5)
# The states are this share of the logits. So near the origin, distances are linear in them. A
# number's logit can lie hundreds of deviations out, and many outputs make a long vector.
_NEAR_ORIGIN, _NEAREST, _FEW_OUTPUTS = 0.02, 0.001, 10
_LINEAR_RATE, _LINEAR_EPOCHS, _LEAST_SPREAD = 0.1, 100, 0.05  # the rate is in logits
_LINEAR_STEPS = 300  # with mini-batches
_WEAK = 0.1  # a probe that saves less of the squared error calls for its own penalty

# A user who gives one of these has said how a node meets its neighbours.
_MIXING = {
    *("hops", "self_weight", "root_weight", "residual", "norm", "merge_manifolds", "axis_readout")
}
# The linear form holds only with its own values of these.
_NOT_LINEAR = {
    *("hidden", "layers", "coreset_size", "attention", "fusion", "edge_attention", "even_coreset"),
    *("lr", "weight_decay", "temperature", "dropout", "input_dropout", "consistency", "orthogonal"),
    *("scaling", "sizes", "degree_features", "mean_aggregation"),
}


class Shortlist(NamedTuple):
    """The rules for one split of a graph's labels."""

    data: Dataset
    given: Settings
    fixed: set[str]  # the names of the settings that the user gave
    labels: int  # for training, in a split without folds
    learned: int  # the labels that this model learns from
    held_out: int  # for validation
    probes: Probes

    def forms(self) -> dict[str, Form]:
        """Returns the forms that are worth a race, by name. The first is the favourite."""
        if self.given.root_weight:
            return {"deep": self._deep()}
        paper = dict([self.paper_form(self._self_weight())])
        if _MIXING & self.fixed:
            return paper
        linear = self._linear()
        is_trusted = bool(linear) and self._suits_the_paper()
        if is_trusted or not linear:
            forms = paper | linear
        elif "smooth" in paper and self.probes.has_alike_neighbors:
            forms = linear | paper
        else:  # the deep form learns all that the plain one does
            forms = linear
        has_validation = self.held_out >= LEAST_TO_COMPARE
        if self.learned >= _LEAST_FOR_DEEP and (
            has_validation or not is_trusted or self._wants_weights_apart()
        ):
            return forms | self._deep_forms()
        can_spare = self.learned >= max(_LEAST_TO_SPARE, _MANY_A_CLASS * count_classes(self.data))
        return forms if has_validation or can_spare else dict([*forms.items()][:1])

    def paper_form(self, self_weight: float | None) -> tuple[str, Form]:
        """Returns the plain or the smooth form, with this self weight or else its usual one."""
        data, given, is_few = self.data, self.given, self.labels < FEW_LABELS
        form: Form = {} if self_weight is None else {"self_weight": self_weight}
        if is_few:
            is_smooth = (data.num_features or _WIDE) >= _WIDE
        else:
            is_smooth = has_words(data) and not given.batch_size
        if not (is_smooth and data.has_classes) or self_weight == OWN_FEATURES:
            return "plain", form
        # In a dense graph a few hops reach far, and average out more of the noise.
        hops, prior = (3, 0.4) if data.topology.degrees.mean() > _DENSE else (5, 1.0)
        hops = _SAMPLED_HOPS if given.batch_size else hops * (2 if data.x is None else 1)
        form = _SMOOTH | form | ({"epochs": 100} if is_few else {})
        form |= {"hidden": self._width(16, 64), "weight_decay": _rounded(prior / self.labels)}
        layers = given.layers if "layers" in self.fixed else 1
        return "smooth", form | {"hops": max(1, hops // layers)}

    def _self_weight(self) -> float | None:
        """Returns another self weight than the usual one, if the probes clearly favour it.

        A node's own features may be the noise that its neighbours average out, or the only signal.
        """
        if self.data.x is None:  # a node's own learned vector would memorise its label
            return 0.0
        own, neighbors = self.probes.mixed(_OWN), self.probes.mixed(_TWO_HOPS)
        # Neighbours of the other class may cancel a feature. The regression magnifies what is left
        # of it, but a network does not.
        is_certain = own.errors.mean() < _CERTAIN * self.probes.constant.errors.mean()
        if is_certain or own.beats(neighbors, share=_LEAST_GAIN):
            return OWN_FEATURES
        usual = self.probes.mixed(Mix(2, OWN_GRAPH["self_weight"]))
        return 0.0 if neighbors.beats(usual, share=_LEAST_GAIN) else None

    def _suits_the_paper(self) -> bool:
        """Whether few labels have to spread over a graph whose neighbours are alike.

        The paper's layers then lead the linear form, by less than so few labels could show.
        """
        data, probes = self.data, self.probes
        if not (data.has_classes and self.labels < FEW_LABELS and probes.has_alike_neighbors):
            return False
        if data.x is None:
            return True
        smoothed = probes.mixed(_SMOOTHED)
        is_blurred = probes.mixed(_OWN).beats(smoothed, 2) or self._self_weight() == OWN_FEATURES
        return smoothed.beats(probes.constant, 1) and not is_blurred

    def _best_mix(self) -> Mix:
        """Returns the better of the baselines' inputs, unless a mix of them beats it."""

        def error(mix: Mix) -> float:
            return float(self.probes.mixed(mix).errors.mean())

        usual, other = min(_OWN, _TWO_HOPS, key=error), min(_OTHER_MIXES, key=error)
        return other if self.probes.mixed(other).beats(self.probes.mixed(usual), 2) else usual

    def _wants_weights_apart(self) -> bool:
        if self.data.x is None:
            return False
        mixed = self.probes.mixed(self._best_mix())
        return self.probes.apart.beats(mixed) or self.probes.sizes.beats(mixed, 0)

    def _linear(self) -> dict[str, Form]:
        """Returns the linear form, if the user's settings allow it."""
        if _NOT_LINEAR & self.fixed or self.given.input_hops:
            return {}
        form: Form = {"layers": 1, "dropout": 0.0}
        if self.data.x is None:  # the learned vectors have no decay, so training has to be short
            form |= {"hidden": self._width(16, 128), "even_coreset": True, "temperature": 0.25}
            form |= {"coreset_size": 2 * form["hidden"], "weight_decay": _rounded(1 / self.learned)}
            return {LINEAR: form | _TWO_HOPS._asdict() | {"lr": 0.02, "epochs": 100}}
        mix, outputs = self._best_mix(), count_classes(self.data)
        if outputs > _MOST_AXES:
            return {}
        fit = self.probes.mixed(mix)
        penalty = PENALTY
        if not fit.beats(self.probes.constant, 2, _WEAK):  # else the constant baseline would win
            # Near even odds, the logistic loss curves 1 / classes as much as the squared one.
            penalty = max(penalty, fit.penalty / max(outputs, 2))
        has_numbers = any(label.kind == "numbers" for label in self.data.every_label)
        scale = _rounded(max(_NEAR_ORIGIN * min(_FEW_OUTPUTS / outputs, 1), _NEAREST))
        scale = _NEAREST if has_numbers else scale
        form |= mix._asdict() | {"hidden": outputs, "coreset_size": 2 * outputs}
        form |= {"axis_readout": True, "attention": "mean", "fusion": False}
        rate, epochs = _LINEAR_RATE * scale / max(fit.spread, _LEAST_SPREAD), _LINEAR_EPOCHS
        if self.given.batch_size:
            epochs = min(self._epochs_of(_LINEAR_STEPS), epochs)
        else:  # it starts from its solution, so fewer and smaller steps will do
            epochs = min(math.ceil(_MOST_READOUT_WORK / self.data.num_nodes / outputs**2), epochs)
            rate *= epochs / _LINEAR_EPOCHS
        decay = penalty * (fit.spread / scale) ** 2 / self.learned
        form |= {"temperature": scale, "lr": _rounded(rate), "weight_decay": _rounded(decay)}
        # The loss is convex, so the last epoch is the best, and any other would win by chance.
        return {LINEAR: form | {"epochs": epochs, "score_every": epochs, "anneal": True}}

    def _deep(self) -> Form:
        layers, dropout = (3, 0.3) if self.learned < FEW_LABELS else (4, 0.2)
        form = _DEEP | {"layers": layers, "dropout": dropout, "hidden": self._width(32, 128)}
        if not self.given.batch_size:
            return form
        patience = min(max(self._epochs_of(_PATIENT_STEPS), _LEAST_PATIENCE), OWN_GRAPH["patience"])
        return form | {"layers": _SAMPLED_HOPS, "patience": patience} | self._input_hops()

    def _input_hops(self) -> Form:
        """Gives back the reach and the precision that two sampled hops lack.

        Words are left as they are, since a hop would fill their zeros.
        """
        data, given, width = self.data, self.given, self.data.num_features
        if not width or has_words(data) or given.sizes == "alone" or "input_hops" in self.fixed:
            return {}
        if width <= _NARROW:
            return {"input_hops": _INPUT_HOPS}
        fits = data.num_nodes * width * (1 + _INPUT_HOPS) <= _MOST_INPUTS
        return {"input_hops": _INPUT_HOPS, "neighbors": _FEW_NEIGHBORS} if fits else {}

    def _deep_forms(self) -> dict[str, Form]:
        deep, probes = self._deep(), self.probes
        if self.data.x is None or "sizes" in self.fixed or not probes.sizes.beats(probes.constant):
            return {"deep": deep}
        forms = {"deep": deep | {"sizes": "added"}}
        if not (self.given.input_hops or probes.mixed(self._best_mix()).beats(probes.sizes)):
            forms["sizes"] = deep | {"sizes": "alone"} | _NO_INPUT_HOPS
        return forms

    def _epochs_of(self, steps: int) -> int:
        """Returns how many epochs have so many mini-batches."""
        size, most = self.given.batch_size, self.given.max_batches
        assert size is not None
        return math.ceil(steps / min(math.ceil(self.learned / size), most or self.learned))

    def _width(self, least: int, most: int) -> int:
        return min(max(2 * count_classes(self.data), least), most)


def has_words(data: Dataset) -> bool:
    return data.x is not None and usual_scaling(data) == "words"


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")
