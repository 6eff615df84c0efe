"""Whole studies on planted truths and planted traps."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from brainbraid.pipeline.study import checks, stages, tasks
from brainbraid.pipeline.study.design import make_design
from brainbraid.pipeline.study.plan import Plan
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.workflows.atlas import REGIONS
from brainbraid.workflows.cohort.data import unstash

N = 90
Y = np.arange(N) % 2
DIAGNOSIS = np.array(["control", "AD"])[Y]


def noise(width, seed=0, n=N):
    return np.random.default_rng(seed).normal(size=(n, width))


def signal(width, seed=0, size=1.2):
    return noise(width, seed) + size * Y[:, None] * (np.arange(width) < 3)


def table(study, name):
    return pd.read_csv(next(study.rglob(f"{name}.tsv")), sep="\t")


def auc(study):
    return table(study, "scores").set_index("model")["auc"]


def cautions(study):
    return " ".join(re.findall(r'caution">(.*?)</div>', (study / "report.html").read_text()))


def test_a_study_finds_planted_features_and_reports_in_a_browser(feature_folder, fit, tmp_path):
    edges = [f"{one}--{other}" for one in REGIONS[:10] for other in REGIONS[20:50]]
    network = pd.DataFrame(signal(300, 1), columns=edges)
    network.iloc[:20] = np.nan
    volumes = pd.DataFrame(-signal(113), columns=REGIONS)
    people = {"diagnosis": np.where(Y, "<b>x $", "=1+1"), "sex": list("MMF") * 30, "age": noise(1, 5)[:, 0]}
    folder = feature_folder(
        people, t1_volume=volumes, connectome_a=network, connectome_b=network + noise(300, 2)
    )
    study = fit(folder, "--models", "auto", "dfuse", "late", "--classes", "=1+1", "<b>x $")

    scores, predictions = table(study, "scores"), table(study, "predictions")
    assert set(scores["model"]) == {
        *("auto", "dfuse", "late", "ridge", "unadjusted:auto", "only:confounds", "only:missingness"),
        *("only:t1_volume", "only:connectome_a", "only:connectome_b"),
    }
    assert (scores["n"] == N).all()
    assert (scores["positive_class"] == "<b>x $").all()
    assert auc(study)["auto"] > 0.85
    own = predictions[predictions["model"] == "auto"]
    by_fold = [roc_auc_score(fold["truth"] == "<b>x $", fold["p_<b>x $"]) for _, fold in own.groupby("fold")]
    assert np.mean(by_fold) == pytest.approx(auc(study)["auto"])
    assert set(own["truth"]) == {"<b>x $", "'=1+1"}
    top = table(study, "ranking").query("rank <= 3").groupby("modality")["feature"].agg(set)
    assert top["t1_volume"] == set(REGIONS[:3])
    assert top["connectome_a"] == set(edges[:3])
    assert {path.suffix for path in (study / "model").rglob("*.*")} == {".json", ".safetensors"}

    page = (study / "report.html").read_text()
    assert "<b>x" not in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    for name in re.findall(r"(?:tables/)?\w+\.tsv", re.sub(r'src="[^"]*"', "", page)):
        assert (study / name).is_file()
    browser = shutil.which("chromium")
    if not browser:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium")
    # The page forbids scripts, so a copy without that rule measures the pictures.
    count = "[...document.images].filter(image => image.naturalWidth).length"
    probe = f"<script>onload = () => document.title = 'drawn ' + {count}</script>"
    (tmp_path / "probe.html").write_text(re.sub(r"<meta http-equiv[^>]*>", probe, page))
    flags = (
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    )
    command = [
        browser,
        *flags.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={tmp_path}/browser",
    ]
    shown = subprocess.run(
        [*command, "--dump-dom", (tmp_path / "probe.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    ).stdout
    assert f"<title>drawn {page.count('<img')}</title>" in shown
    assert "t1_volume on the brain" in shown
    assert "connectome_a on the brain" in shown
    assert "auto can tell &lt;b&gt;x $ (positive) from =1+1" in shown


def test_selecting_from_wide_noise_scores_chance_and_a_permutation_test_agrees(feature_folder, fit):
    study = fit(
        feature_folder({"diagnosis": DIAGNOSIS}, wide=noise(2000)), "--max-features", 20, "--permutations", 6
    )
    assert abs(table(study, "permutations")["auc"].mean() - 0.5) < 0.08
    assert auc(study)["ridge"] < 0.65
    assert "There is no evidence" in (study / "report.html").read_text()


def test_repeat_visits_do_not_inflate_the_score(feature_folder, fit):
    people = {
        "participant_id": np.repeat(np.arange(N), 3),
        "session_id": list("abc") * N,
        "diagnosis": np.repeat(DIAGNOSIS, 3),
    }
    folder = feature_folder(people, scan=np.repeat(noise(150), 3, axis=0) + 0.05 * noise(150, 1, 3 * N))
    study = fit(folder)
    assert auc(study)["ridge"] < 0.65
    assert table(study, "scores")["n"].tolist() == [N]
    settings = StudySettings("diagnosis")
    plan = Plan(make_design(folder, settings), settings, study / "work")
    for partition in plan.folds(0):
        for training in partition.sets(plan.models[0]):
            assert not set(plan.cohort.groups[training.train]) & set(plan.cohort.groups[training.test])
            assert set(training.train) <= set(partition.outer.train)


def test_changing_a_held_out_row_changes_nothing_that_is_fitted(feature_folder, tmp_path):
    settings = StudySettings("diagnosis", folds=3, inner_folds=2, subsamples=20, max_features=10, combat=True)
    age, values, results = noise(1, 3)[:, 0], signal(40), []
    for name in ("before", "after"):
        folder = feature_folder(
            {"diagnosis": DIAGNOSIS, "age": age, "site": list("AAB") * 30}, name, wide=values
        )
        plan = Plan(make_design(folder, settings), settings, tmp_path / f"{name}_work")
        job = tasks.Fit(plan.models[0], plan.folds(0)[0], "cpu", 0)
        paths = [tasks.make_matrices(training, tmp_path / f"{name}_work") for training in job.sets]
        results.append((unstash(paths[0]).train, tasks.cached_fit((job, paths), tmp_path).probabilities))
        changed = job.partition.outer.test[0]
        values[changed], age[changed] = 1000, 500
    pd.testing.assert_frame_equal(results[0][0], results[1][0])
    np.testing.assert_array_equal(results[0][1][1:], results[1][1][1:])
    assert results[0][1][0, 0] != results[1][1][0, 0]


@pytest.mark.parametrize("cause", ["site", "age", "missingness"])
def test_a_label_driven_by_something_else_is_called_out(feature_folder, fit, cause):
    driver = np.where(np.arange(N) < 76, Y, 1 - Y)
    people = {"diagnosis": DIAGNOSIS, "site": list("AAB") * 30, "age": noise(1, 1)[:, 0]}
    modalities = {"scan": noise(10) + 2 * driver[:, None] * (cause != "missingness")}
    if cause == "missingness":
        modalities["pet"] = np.where(driver[:, None], noise(5, 2), np.nan)
    else:
        people[cause] = np.array(["A", "B"])[driver] if cause == "site" else people["age"] + 5 * driver
    study = fit(feature_folder(people, **modalities), "--confounds", "none")
    named = "which modalities are missing" if cause == "missingness" else cause
    assert re.search(f"from {named} .*does not clearly beat", cautions(study))
    assert cause == "missingness" or f"predictions follow {cause}" in cautions(study)


def test_confounds_are_removed_by_default_and_sites_can_be_held_out(feature_folder, fit):
    driver = np.where(np.arange(N) < 70, Y, 1 - Y)
    people = {"diagnosis": DIAGNOSIS, "age": 60 + 10 * driver, "centre": [1, 2, 3] * 30}
    study = fit(feature_folder(people, scan=noise(10) + 3 * driver[:, None]), "--site", "Centre")
    assert auc(study)["ridge"] < 0.62 < auc(study)["unadjusted:ridge"]
    assert table(study, "leave_site_out")["level"].tolist() == ["sites", "1", "2", "3"]


def test_head_size_is_removed_from_volumes_only(feature_folder):
    people = {"diagnosis": DIAGNOSIS, "head_size": noise(1)[:, 0]}
    design = make_design(
        feature_folder(people, t1_volume=noise(2), t1_thickness=noise(2)), StudySettings("diagnosis")
    )
    assert design.only == {"head_size": ["t1_volume:f0", "t1_volume:f1"]}
    assert design.classes == ["control", "AD"]


def test_the_label_in_disguise_is_called_out(feature_folder, fit):
    clinical = pd.DataFrame({"cdr": Y * 0.5, "height": noise(1)[:, 0]})
    assert "in disguise: clinical:cdr (AUC 1.00)." in cautions(
        fit(feature_folder({"diagnosis": DIAGNOSIS}, clinical=clinical))
    )


@pytest.mark.parametrize(
    ("people", "options", "status", "message"),
    [
        ({"age": 30 + 40 * Y + noise(1)[:, 0]}, [], 64, "age nearly determines diagnosis"),
        ({"age": ["89+"] + ["70"] * 89}, [], 65, "column 'age', row sub-000"),
        ({"diagnosis": ["AD"] * N}, [], 65, "holds only 'AD'"),
        ({"diagnosis": [*DIAGNOSIS[:-1], "FTD"]}, [], 65, "'FTD' for only 1 people with features (sub-089)"),
        ({}, ["--classes", "AD", "MCI"], 64, "holds only AD, control"),
        ({}, ["--confounds", "bmi"], 64, "no such column"),
        ({}, ["--modalities", "pet"], 64, "It has: scan"),
        ({}, ["--models", "dfuse"], 64, "dfuse cannot be used here"),
    ],
)
def test_a_study_that_cannot_be_right_stops_before_fitting(
    feature_folder, fit, people, options, status, message
):
    folder = feature_folder({"diagnosis": DIAGNOSIS} | people, scan=noise(4))
    assert message in fit(folder, *options, status=status)
    assert "dfuse" in options or not folder.with_name("features_study").exists()


def test_a_continuous_target_is_named_as_such_in_a_small_cohort(feature_folder, fit):
    folder = feature_folder({"diagnosis": [*range(60, 70), 60, 61]}, scan=noise(4)[:12])
    assert "has 10 different values. brainbraid predicts classes" in fit(folder, status=65)


def test_the_rare_edges_of_a_network_flag_nobody(feature_folder, fit, brainbraid, tmp_path):
    def network(seed):
        rng = np.random.default_rng(seed)
        rare = rng.lognormal(sigma=3, size=(N, 300)) * (rng.random((N, 300)) < 0.05)
        return np.hstack([20 + signal(5, seed), rare])

    study = fit(feature_folder({"diagnosis": DIAGNOSIS}, network=network(0)), "--max-features", 10)
    edges = network(1)
    edges[0] *= 1000
    new = feature_folder({"diagnosis": DIAGNOSIS}, "new", network=edges)
    assert brainbraid("predict", study, new, tmp_path / "scored")[0] == 0
    assert table(tmp_path / "scored", "predictions")["flags"].dropna().to_dict() == {
        0: "network out of range"
    }


def test_a_study_too_large_for_the_memory_says_so_before_fitting(feature_folder, fit, monkeypatch):
    monkeypatch.setattr(stages, "fit_gigabytes", lambda values: 9)
    said = fit(feature_folder({"diagnosis": DIAGNOSIS}, scan=noise(4)), "--mem", "8G", status=64)
    assert "need about 10 GB of memory, and there are 8" in said


def test_a_fit_that_failed_is_redone_by_the_next_run(feature_folder, tmp_path, monkeypatch):
    settings = StudySettings("diagnosis")
    plan = Plan(
        make_design(feature_folder({"diagnosis": DIAGNOSIS}, scan=noise(4)), settings), settings, tmp_path
    )
    job = (tasks.Fit(plan.models[0], plan.final(), "cpu", 0), [])
    monkeypatch.setattr(tasks, "_fit", lambda *job: np.empty(2**58))
    with pytest.raises(MemoryError):
        tasks.cached_fit(job, tmp_path)
    monkeypatch.setattr(tasks, "_fit", lambda *job: "done")
    assert tasks.cached_fit(job, tmp_path) == "done"


def test_one_easy_class_among_many_is_no_label_in_disguise(feature_folder):
    y = np.arange(200) % 5
    scan = pd.DataFrame({"easy": (y == 0) * 1.0, "stage": y.clip(1)})
    design = make_design(feature_folder({"diagnosis": y}, scan=scan), StudySettings("diagnosis"))
    assert "disguise: scan:stage (AUC 1.00). " in checks.disguised_labels(design)[0]


def test_exclusions_are_obeyed(feature_folder, tmp_path):
    folder = feature_folder({"diagnosis": DIAGNOSIS}, t1_volume=noise(2), connectome_pico=noise(2))
    verdicts = tmp_path / "exclude.csv"
    verdicts.write_text("participant_id,modality\nsub-000,\n001,dwi\nsub-002,t1_volume\n")
    design = make_design(folder, StudySettings("diagnosis", exclude=verdicts))
    assert design.left_out.to_dict() == {("sub-000", ""): "excluded by the user"}
    assert design.X.iloc[:3].notna().to_numpy().tolist() == [[0, 0, 1, 1], [1, 1, 0, 0], [1, 1, 1, 1]]


def test_a_rerun_fits_only_the_new_model(feature_folder, fit, monkeypatch):
    folder = feature_folder({"diagnosis": np.array(["a", "b", "c"])[np.arange(N) % 3]}, scan=noise(4))
    study = fit(folder)
    first, fitted, real = auc(study)["ridge"], [], tasks._fit
    for entry in study.glob("work/fits/*/python-*/"):
        entry.with_suffix(".lock").write_text("left by a killed job")
    monkeypatch.setattr(tasks, "_fit", lambda job, paths: fitted.append(job.arm.name) or real(job, paths))
    assert auc(fit(folder, "--models", "ridge", "lasso"))["ridge"] == first
    assert set(fitted) == {"lasso"}


class TestNewCohort:
    @pytest.fixture
    def study(self, feature_folder, fit):
        people = {"diagnosis": DIAGNOSIS, "age": np.linspace(60, 80, N), "site": list("AAB") * 30}
        folder = feature_folder(people, connectome_pico=signal(20), blood=signal(4, 1))
        self.describe(folder, seeds=100)
        return fit(folder, "--max-features", 10)

    @staticmethod
    def describe(folder, seeds):
        recipe = {"kind": "dwi", "method": 1, "seeds": seeds, "edges": "ends", "atlas": None}
        content = {"modalities": {"connectome_pico": {"recipe": recipe}}}
        stamp = {"format": "features", "format_version": 1, "brainbraid": "0.1.0"}
        (folder / "features.json").write_text(json.dumps(stamp | content))

    def test_rows_are_scored_flagged_and_validated(self, study, feature_folder, brainbraid, tmp_path):
        people = pd.DataFrame({"diagnosis": DIAGNOSIS, "age": 70.0, "site": "a"})
        people.loc[0, "site"], people.loc[1, "age"], people.loc[2, "age"] = "C", 99, np.nan
        network, blood = pd.DataFrame(signal(20, 7)).add_prefix("f"), signal(4, 8)
        network.iloc[3] *= 1000
        network.iloc[4] = blood[4] = np.nan
        new = feature_folder(people, "new", connectome_pico=network, blood=blood)
        assert brainbraid("predict", study, new, tmp_path / "a")[0] == 0
        first = table(tmp_path / "a", "predictions")
        assert first.columns.tolist() == ["participant_id", "prediction", "p_control", "p_AD", "flags"]
        flags = ["unseen site", "age out of range", "no age", "connectome_pico out of range", "no features"]
        assert first["flags"][:5].tolist() == flags
        assert first["flags"][5:].isna().mean() > 0.9
        assert auc(tmp_path / "a")["ridge"] > 0.85
        assert "External validation" in (tmp_path / "a" / "report.html").read_text()

        reordered = network.iloc[:, ::-1].assign(extra=network["f0"])
        unlabelled = feature_folder(
            people.drop(columns="diagnosis"), "other", connectome_pico=reordered, blood=blood
        )
        assert brainbraid("predict", study, unlabelled, tmp_path / "b")[0] == 0
        pd.testing.assert_frame_equal(table(tmp_path / "b", "predictions"), first)
        assert not (tmp_path / "b" / "report.html").exists()

    def test_other_features_are_refused_with_the_difference(
        self, study, feature_folder, brainbraid, tmp_path
    ):
        new = feature_folder({"age": [70] * N}, "new", connectome_pico=signal(10))
        assert (
            "lacks 10 of the model's 20 columns: f10" in brainbraid("predict", study, new, tmp_path / "a")[1]
        )
        self.describe(new, seeds=5)
        status, said = brainbraid("predict", study, new, tmp_path / "a")
        assert (status, "seeds 5 against 100" in said) == (65, True)

    def test_like_takes_the_settings_from_the_model(self, study):
        from brainbraid.pipeline.errors import UsageError
        from brainbraid.pipeline.recipes import options_like

        assert options_like(study, {"nprocs": 2}) == {
            "nprocs": 2,
            "seeds": 100,
            "edges": "ends",
            "trackers": ["pico"],
        }
        with pytest.raises(UsageError, match="--seeds must be as in"):
            options_like(study, {"seeds": 7})


def test_a_folder_of_the_users_is_never_taken_for_a_study(feature_folder, fit, tmp_path):
    for name in ("work", "model"):
        (tmp_path / "features_study" / name).mkdir(parents=True)
    assert "holds other files" in fit(feature_folder({"diagnosis": DIAGNOSIS}, scan=noise(4)), status=64)
