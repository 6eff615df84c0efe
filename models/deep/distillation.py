"""Learning from people with missing modalities, by a hierarchy of teachers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from torch import Tensor

from brainbraid.models.blocks import Bools, Floats
from brainbraid.models.deep.estimator import DeepClassifier, Ensemble, State, Task, is_amount
from brainbraid.models.deep.mdnn import BranchedNetwork
from brainbraid.models.deep.network import (
    Batch,
    Network,
    Output,
    Targets,
    Weights,
    cross_entropy,
    log_probabilities,
)
from brainbraid.models.deep.teachers import (
    Subset,
    Teacher,
    have_subset,
    run_subset,
    subset_widths,
    train_teachers,
)
from brainbraid.models.folds import Training

_MIN_ROWS = 10  # for a network on several modalities
_FINE_TUNING = 0.3  # of the learning rate, for a network that starts from its teachers
_MAX_PATTERNS = 3  # that get a student of their own, besides the complete one


class StudentNetwork(BranchedNetwork):
    """The multimodal network, trained on labels and on its teachers' softened probabilities."""

    def __init__(
        self, widths: Sequence[int], n_classes: int, width: int, imitation: float, temperature: float
    ) -> None:
        super().__init__(widths, n_classes, width)
        self.imitation, self.temperature = imitation, temperature

    def loss(self, w: Weights, batch: Batch, targets: Targets) -> Tensor:
        logits = self.forward(w, batch).logits
        losses = cross_entropy(logits, targets)
        if batch.noise is not None and targets.soft is not None:
            # Up to a constant, the mean divergence from the teachers is the cross-entropy with their mean.
            mismatch = -(targets.soft.mT * log_probabilities(logits / self.temperature)).sum(dim=1)
            losses = losses + self.imitation * self.temperature**2 * mismatch
        return targets.mean(losses)


@dataclass
class _School:
    """The hierarchy of one ensemble, while it is built."""

    ensemble: Ensemble
    trained: dict[Subset, Teacher] = field(default_factory=dict)
    kept: list[Subset] = field(default_factory=list)
    students: list[Subset] = field(default_factory=list)

    def can_learn(self, subset: Subset) -> bool:
        """Whether enough people have these modalities, with every class among them."""
        first = self.ensemble[0]
        y = first.y[have_subset(first.present, subset)]
        return len(y) >= _MIN_ROWS and len(np.unique(y)) == len(np.unique(first.y))

    def candidates(self, level: int) -> list[Subset]:
        """The subsets of this size whose teachers one level down were all kept."""
        good = sorted(subset[0] for subset in self.kept if len(subset) == 1)
        return [
            subset
            for subset in combinations(good, level)
            if all(below in self.kept for below in combinations(subset, level - 1)) and self.can_learn(subset)
        ]

    def patterns(self) -> list[Subset]:
        """The complete set of modalities, and the commonest other sets that people have."""
        present = self.ensemble[0].present
        everything = tuple(range(present.shape[1]))
        rows, sizes = np.unique(present, axis=0, return_counts=True)
        counts = {tuple(np.flatnonzero(row).tolist()): size for row, size in zip(rows, sizes, strict=True)}
        common = sorted(counts.keys() - {everything}, key=lambda subset: (-counts[subset], subset))
        partial = [subset for subset in common if len(subset) > 1 and self.can_learn(subset)][:_MAX_PATTERNS]
        return [*partial, everything] if self.can_learn(everything) else partial


@dataclass(kw_only=True, eq=False, repr=False)
class TeacherStudent(DeepClassifier):
    """A student on the people who have all modalities, taught by teachers who saw everyone else too.

    Teachers are trained for single modalities, then pairs and so on, each on all who have its subset and
    each taught by the level below. A network minimises its cross-entropy plus `imitation` times T^2 times
    the mean of KL(teacher || network) at temperature T. After each level the weak teachers are pruned, by
    their held-out gain in log likelihood. The student learns from all that remain, and uses every
    modality (Wang 2020, section 6.1).

    Departures: the divergence runs in Hinton's direction, not that of Eq. 6.5. Each branch starts from the
    weights of its modality's teacher. The commonest incomplete patterns of modalities get a student too,
    so nobody in training needs to have them all. A new person goes to the best network, teacher or student,
    that their modalities allow, judged on held-out people.

    Parameters
    ----------
    imitation : float
        The weight of the teachers against the labels.
    temperature : float
        T, which softens their probabilities.
    prune : float
        A teacher is dropped if its gain is under this share of the best at its level.
    max_teachers : int
        The most that are kept at a level.

    The others are those of `DeepClassifier`.

    Attributes
    ----------
    teachers_ : pandas.DataFrame
        Each network's `modalities` (joined by "+"), held-out `gain` and `role`: teacher, pruned or student.
    """

    imitation: float = 0.2
    temperature: float = 2.0
    prune: float = 0.6
    max_teachers: int = 3

    def _network(self, widths: list[int], n_classes: int) -> Network:
        return StudentNetwork(widths, n_classes, self.width, self.imitation, self.temperature)

    def _fit(self, data: Training) -> None:
        super()._fit(data)
        names = data.blocks.modalities
        self.teachers_ = pd.DataFrame(
            [
                ("+".join(names[m] for m in n["subset"]), n["gain"], n["role"])
                for n in self.state_["networks"]
            ],
            columns=["modalities", "gain", "role"],
        )

    def _train(self, ensembles: list[Ensemble], task: Task) -> list[State]:
        schools = [_School(ensemble) for ensemble in ensembles]
        singles: list[Subset] = [(modality,) for modality in range(len(task.widths))]
        for level in range(1, max(2, len(singles))):
            wanted = [singles if level == 1 else school.candidates(level) for school in schools]
            self._teach(schools, wanted, task)
            for school, subsets in zip(schools, wanted, strict=True):
                school.kept += self._survivors({subset: school.trained[subset].gain for subset in subsets})
        for school in schools:
            school.students = [subset for subset in school.patterns() if subset not in school.trained]
        self._teach(schools, [school.students for school in schools], task)
        return [{"networks": _ranked_networks(school)} for school in schools]

    def _survivors(self, gains: Mapping[Subset, float]) -> list[Subset]:
        ranked = sorted(gains, key=lambda subset: -gains[subset])[: self.max_teachers]
        return [subset for subset in ranked if gains[subset] >= max(self.prune * gains[ranked[0]], 0)]

    def _teach(self, schools: list[_School], wanted: list[list[Subset]], task: Task) -> None:
        """Train the wanted subsets of each school, a stack to a subset."""
        for subset in sorted({subset for subsets in wanted for subset in subsets}):
            takers = [school for school, subsets in zip(schools, wanted, strict=True) if subset in subsets]
            network = self._network(subset_widths(task.widths, subset), task.n_classes)
            ensembles = [s.ensemble if len(subset) == 1 else self._pupils(s, subset, task) for s in takers]
            rate = self.learning_rate * (1 if len(subset) == 1 else _FINE_TUNING)
            lesson = replace(task, schedule=replace(task.schedule, learning_rate=rate))
            for school, teacher in zip(
                takers, train_teachers(network, subset, ensembles, lesson), strict=True
            ):
                school.trained[subset] = teacher

    def _pupils(self, school: _School, subset: Subset, task: Task) -> Ensemble:
        """Members with their lessons. Each learns from teachers that held out the same people as it does."""
        teachers = [kept for kept in school.kept if set(kept) < set(subset)]
        if subset not in school.students:
            teachers = [kept for kept in teachers if len(kept) == len(subset) - 1]
        # If none was worth keeping, imitating the weak ones holds the network near the class shares.
        logits = np.array([school.trained[kept].logits for kept in teachers or [(m,) for m in subset]])
        soft = softmax(logits / self.temperature, axis=-1).mean(axis=0)
        start = self._inherited(school, subset, task)
        return [
            replace(member, soft=soft[i], start={name: weights[i] for name, weights in start.items()})
            for i, member in enumerate(school.ensemble)
        ]

    def _inherited(self, school: _School, subset: Subset, task: Task) -> dict[str, Floats]:
        """Weights that add up the logits of the single-modality teachers, damped as they overlap."""
        singles = []
        for modality in subset:
            network = self._network([task.widths[modality]], task.n_classes)
            weights = network.unpack(torch.from_numpy(school.trained[modality,].weights))
            singles.append({name: part.numpy() for name, part in weights.items()})
        start = {
            name: np.concatenate([single[name] for single in singles], axis=1)
            for name in ("branch", "branch.bias", "output")
        }
        start["output"] /= np.sqrt(len(subset))
        start["output.bias"] = np.mean([single["output.bias"] for single in singles], axis=0)
        for place, single in enumerate(singles):
            start |= {f"input{place}": single["input0"], f"input{place}.bias": single["input0.bias"]}
        return start

    def _forward(self, state: State, x: Tensor, present: Bools) -> Output:
        """A row's logits come from one network; each modality is represented by the best that has it."""
        widths, members = state["widths"], len(state["networks"][0]["weights"])
        logits = x.new_zeros(members, len(x), state["n_classes"])
        joint = x.new_zeros(members, len(x), len(widths), self.width)
        waiting = np.ones(len(x), bool)
        described: set[int] = set()
        for entry in state["networks"]:
            subset = entry["subset"]
            served = waiting & have_subset(present, subset)
            if not served.any() and described.issuperset(subset):
                continue
            network = self._network(subset_widths(widths, subset), state["n_classes"])
            output = run_subset(network, entry["weights"], x, present, widths, subset)
            logits = torch.where(torch.from_numpy(served)[:, None], output.logits, logits)
            for modality, units in zip(subset, output.joint.split(self.width, dim=2), strict=True):
                if modality not in described:
                    joint[:, :, modality] = units
            waiting &= ~served
            described.update(subset)
        return Output(joint.flatten(2), logits)

    def _obstacle(self, columns: Mapping[str, Sequence[str]]) -> str | None:
        return "distillation needs two or more modalities" if len(columns) < 2 else None

    def _check_settings(self) -> None:
        super()._check_settings()
        self._require_counts("max_teachers")
        self._require("imitation", is_amount, "a number from 0")
        self._require("temperature", lambda v: is_amount(v) and v > 0, "a number above 0")
        self._require("prune", lambda v: is_amount(v) and v <= 1, "from 0 to 1")


def _ranked_networks(school: _School) -> list[State]:
    """Every network, pruned ones too, since somebody may have nothing else. The best comes first.

    A larger network has fewer people, so its own gain is too noisy to rank by. It is compared with the best
    of its parts on the people they share, and comes first unless it is worse by a standard error.
    """
    merit: dict[Subset, float] = {}
    for subset in sorted(school.trained, key=len):
        network = school.trained[subset]
        merit[subset] = network.gain
        if parts := [part for part in merit if set(part) < set(subset)]:
            best = max(parts, key=merit.__getitem__)
            lead = network.held_out - school.trained[best].held_out
            if len(lead := lead[np.isfinite(lead)]):
                merit[subset] = merit[best] + lead.mean() + lead.std() / np.sqrt(len(lead))
    ranked = sorted(school.trained.items(), key=lambda item: -merit[item[0]])
    roles = dict.fromkeys(school.kept, "teacher") | dict.fromkeys(school.students, "student")
    return [
        {
            "subset": subset,
            "weights": network.weights,
            "gain": network.gain,
            "role": roles.get(subset, "pruned"),
        }
        for subset, network in ranked
    ]
