"""The template, its tissue priors and the two atlases on its grid. Importing this loads none of them.

The template is the symmetric ICBM 2009a that nilearn installs. ``resources/README.md`` says where the
label maps come from, and under which licences.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from brainbraid.workflows.images import Image

_SIDES = ("Left", "Right")
_HARVARD_OXFORD_CORTEX = (
    "Frontal_Pole",
    "Insular_Cortex",
    "Superior_Frontal_Gyrus",
    "Middle_Frontal_Gyrus",
    "Inferior_Frontal_Gyrus_pars_triangularis",
    "Inferior_Frontal_Gyrus_pars_opercularis",
    "Precentral_Gyrus",
    "Temporal_Pole",
    "Superior_Temporal_Gyrus_anterior_division",
    "Superior_Temporal_Gyrus_posterior_division",
    "Middle_Temporal_Gyrus_anterior_division",
    "Middle_Temporal_Gyrus_posterior_division",
    "Middle_Temporal_Gyrus_temporooccipital_part",
    "Inferior_Temporal_Gyrus_anterior_division",
    "Inferior_Temporal_Gyrus_posterior_division",
    "Inferior_Temporal_Gyrus_temporooccipital_part",
    "Postcentral_Gyrus",
    "Superior_Parietal_Lobule",
    "Supramarginal_Gyrus_anterior_division",
    "Supramarginal_Gyrus_posterior_division",
    "Angular_Gyrus",
    "Lateral_Occipital_Cortex_superior_division",
    "Lateral_Occipital_Cortex_inferior_division",
    "Intracalcarine_Cortex",
    "Frontal_Medial_Cortex",
    "Juxtapositional_Lobule_Cortex_(formerly_Supplementary_Motor_Cortex)",
    "Subcallosal_Cortex",
    "Paracingulate_Gyrus",
    "Cingulate_Gyrus_anterior_division",
    "Cingulate_Gyrus_posterior_division",
    "Precuneous_Cortex",
    "Cuneal_Cortex",
    "Frontal_Orbital_Cortex",
    "Parahippocampal_Gyrus_anterior_division",
    "Parahippocampal_Gyrus_posterior_division",
    "Lingual_Gyrus",
    "Temporal_Fusiform_Cortex_anterior_division",
    "Temporal_Fusiform_Cortex_posterior_division",
    "Temporal_Occipital_Fusiform_Cortex",
    "Occipital_Fusiform_Gyrus",
    "Frontal_Operculum_Cortex",
    "Central_Opercular_Cortex",
    "Parietal_Operculum_Cortex",
    "Planum_Polare",
    "Heschl's_Gyrus_(includes_H1_and_H2)",
    "Planum_Temporale",
    "Supracalcarine_Cortex",
    "Occipital_Pole",
)
_DESIKAN_KILLIANY_CORTEX = {
    1: "bankssts",
    2: "caudalanteriorcingulate",
    3: "caudalmiddlefrontal",
    5: "cuneus",
    6: "entorhinal",
    7: "fusiform",
    8: "inferiorparietal",
    9: "inferiortemporal",
    10: "isthmuscingulate",
    11: "lateraloccipital",
    12: "lateralorbitofrontal",
    13: "lingual",
    14: "medialorbitofrontal",
    15: "middletemporal",
    16: "parahippocampal",
    17: "paracentral",
    18: "parsopercularis",
    19: "parsorbitalis",
    20: "parstriangularis",
    21: "pericalcarine",
    22: "postcentral",
    23: "posteriorcingulate",
    24: "precentral",
    25: "precuneus",
    26: "rostralanteriorcingulate",
    27: "rostralmiddlefrontal",
    28: "superiorfrontal",
    29: "superiorparietal",
    30: "superiortemporal",
    31: "supramarginal",
    32: "frontalpole",
    33: "temporalpole",
    34: "transversetemporal",
    35: "insula",
}
_SUBCORTEX = {
    "Lateral-Ventricle": (4, 43),
    "Inf-Lat-Vent": (5, 44),
    "Cerebral-White-Matter": (2, 41),
    "Cerebellum-White-Matter": (7, 46),
    "Cerebellum-Cortex": (8, 47),
    "Thalamus": (10, 49),
    "Caudate": (11, 50),
    "Putamen": (12, 51),
    "Pallidum": (13, 52),
    "Hippocampus": (17, 53),
    "Amygdala": (18, 54),
    "Accumbens-area": (26, 58),
    "VentralDC": (28, 60),
}

REGIONS: tuple[str, ...] = (
    *(f"{side}_{name}" for name in _HARVARD_OXFORD_CORTEX for side in _SIDES),
    *(f"Left_{name}" for name in ("Thalamus", "Caudate", "Putamen", "Pallidum")),
    "Brain-Stem",
    *(f"Left_{name}" for name in ("Hippocampus", "Amygdala", "Accumbens")),
    *(f"Right_{name}" for name in ("Thalamus", "Caudate", "Putamen", "Pallidum")),
    *(f"Right_{name}" for name in ("Hippocampus", "Amygdala", "Accumbens")),
    *(f"{side}_Cerebellum" for side in _SIDES),
)
"""The names of the 113 regions. Region ``i`` has label ``i + 1``."""

CEREBELLUM = (112, 113)
"""The labels of the cerebellum among the 113."""

DK_CORTEX: dict[int, str] = {
    base + number: f"ctx-{side}-{name}"
    for base, side in ((1000, "lh"), (2000, "rh"))
    for number, name in _DESIKAN_KILLIANY_CORTEX.items()
}
"""The 68 Desikan-Killiany regions, by FreeSurfer's numbers."""

DK_REGIONS: dict[int, str] = {
    **{
        number: f"{side}-{name}"
        for name, numbers in _SUBCORTEX.items()
        for side, number in zip(_SIDES, numbers, strict=True)
    },
    14: "3rd-Ventricle",
    15: "4th-Ventricle",
    16: "Brain-Stem",
    **DK_CORTEX,
}
"""Every label of the ``DK`` atlas. White matter takes in the corpus callosum, a ventricle its plexus."""

NUCLEI: dict[int, int] = {
    number: REGIONS.index(f"{side}_{name.removesuffix('-area')}") + 1
    for name in ("Thalamus", "Caudate", "Putamen", "Pallidum", "Hippocampus", "Amygdala", "Accumbens-area")
    for side, number in zip(_SIDES, _SUBCORTEX[name], strict=True)
}
"""The subcortical grey structures of both atlases: FreeSurfer's number, and the label among the 113."""

MIN_COVERAGE = 0.5
"""A region with a smaller share inside a scan's field of view has no mean and no connections."""

RESOURCES = Path(__file__).with_name("resources")


def names_file(labels: Path) -> Path:
    """Say where BIDS keeps the names of a label image's regions: in the ``.tsv`` of the same name."""
    return labels.with_name(labels.name.removesuffix(".gz")).with_suffix(".tsv")


@cache
def template() -> Image:
    """Load the T1w template: 1 mm, RAS, brain only, from 0 to 1. It is shared, so do not write to it."""
    return _icbm("t1")


def tissue_priors() -> Image:
    """Load the probabilities of CSF, grey matter and white matter, as a 4D image on the template's grid."""
    import numpy as np

    grey, white = _icbm("gm").data, _icbm("wm").data
    fluid = np.clip((template().data > 0) - grey - white, 0, 1)
    return template().like(np.stack([fluid, grey, white], axis=-1))


@cache
def template_labels(atlas: Literal["HO113", "DK"], wide: bool = False) -> Image:
    """Load an atlas, on the template's grid. It is shared, so do not write to it.

    The ``wide`` map holds the cortical regions alone, widened to wherever a person's cortex may land.
    """
    from brainbraid.workflows.images import load_image

    return load_image(RESOURCES / f"atlas-{atlas}{'_desc-wide' * wide}_dseg.nii.gz", dtype=None)


def _icbm(kind: str) -> Image:
    from brainbraid.workflows.images import load_image

    # Importing nilearn takes longer than reading the file.
    nilearn = find_spec("nilearn")
    assert nilearn and nilearn.origin
    name = f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"
    image = load_image(Path(nilearn.origin).parent / "datasets" / "data" / name)
    return image.like(image.data / image.data.max())
