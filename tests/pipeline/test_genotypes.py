"""Genotype files, their ids, plink2 as an oracle, and whole studies with SNPs."""

import gzip
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy import stats

from brainbraid.models.deep.bottleneck import InformationBottleneck
from brainbraid.models.genetics.association import Sample, associate
from brainbraid.pipeline.errors import DataError, NoInputError
from brainbraid.pipeline.genotypes.cohort import Genotypes, match_ids
from brainbraid.pipeline.genotypes.plink import BED_MAGIC, bed_rows
from brainbraid.pipeline.genotypes.samples import match_samples, sample_ids
from brainbraid.pipeline.people import read_people
from brainbraid.pipeline.simulate.cohort import ATROPHIED, draw_cohort
from brainbraid.pipeline.simulate.genotypes import RISK_VARIANT, write_genotypes
from brainbraid.pipeline.study import snps
from brainbraid.pipeline.study.design import make_design
from brainbraid.pipeline.study.plan import Plan
from brainbraid.pipeline.study.settings import StudySettings
from brainbraid.workflows.atlas import REGIONS
from brainbraid.workflows.cohort.snps import ChosenSnps

N = 90
Y = np.arange(N) % 2
IDS = [f"{number:03d}" for number in range(N)]
DIAGNOSIS = np.array(["control", "AD"])[Y]
OTHER_STRAND = str.maketrans("ACGT", "TGCA")


def people_named(ids, **columns):
    return pd.DataFrame(columns, pd.MultiIndex.from_tuples([(f"sub-{name}", "") for name in ids]))


def table(folder, name):
    return pd.read_csv(next(folder.rglob(f"{name}.tsv")), sep="\t")


def read_all(path, people):
    calls = Genotypes([path], people)
    every = np.arange(calls.shape[0])
    return calls[every], calls.describe(every)


def write_bed(path, codes, variants, ids):
    path.write_bytes(BED_MAGIC + bed_rows(np.where(codes < 0, 3, codes)))
    columns = ["chromosome", "id", "distance", "position", "second", "first"]
    variants.assign(distance=0)[columns].to_csv(path.with_suffix(".bim"), sep="\t", header=False, index=False)
    path.with_suffix(".fam").write_text("".join(f"{name} {name} 0 0 0 -9\n" for name in ids))
    return path


def swapped(codes, variants, rows):
    codes, variants = codes.copy(), variants.copy()
    codes[rows] = np.where(codes[rows] < 0, -9, 2 - codes[rows])
    variants.loc[rows, ["first", "second"]] = variants.loc[rows, ["second", "first"]].to_numpy()
    return codes, variants


@pytest.fixture
def bed(tmp_path):
    """Noise, and one SNP that nearly tells the classes apart."""
    copies = np.random.default_rng(0).binomial(2, np.where(Y, 0.85, 0.1))
    write_genotypes(tmp_path / "genes.bed", IDS, 1500, 0, copies)
    bim = tmp_path / "genes.bim"
    bim.write_text(re.sub(r"sim(?=\d)", "rs", bim.read_text()))
    return tmp_path / "genes.bed"


@pytest.fixture
def plink2(tmp_path):
    if not shutil.which("plink2"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs plink2")

    def run(*words):
        command = ["plink2", "--threads", 1, "--memory", 700, "--out", tmp_path / "plink", *words]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return tmp_path / "plink"

    return run


def test_quality_control_and_association_agree_with_plink2(shared, plink2, tmp_path):
    people = read_people(shared / "genotypes")
    codes, variants = read_all(shared / "genotypes/hapmap3.bed", people)
    rng, ids = np.random.default_rng(0), pd.read_csv(shared / "genotypes/hapmap3.psam", sep="\t")["IID"]
    # These data are too clean to try the filters, so some people and SNPs lose calls around the limits.
    codes[:, :40][rng.random((len(codes), 40)) < np.linspace(0.08, 0.12, 40)] = -9
    codes[-200:][rng.random((200, len(ids))) < 0.045] = -9
    calls = Genotypes([write_bed(tmp_path / "holes.bed", codes, variants, ids)], people)
    age, sex = rng.normal(70, 8, len(ids)), rng.integers(2, size=len(ids))
    risk = 0.4 * codes[:10].clip(0).sum(axis=0) + 0.05 * age
    y = (risk - risk.mean() + rng.logistic(size=len(ids)) > 0).astype(np.intp)
    traits = pd.DataFrame({"#FID": ids, "IID": ids, "trait": y + 1, "age": age, "sex": sex})

    def glm(rows, *filters):
        traits[rows].to_csv(tmp_path / "traits", sep="\t", index=False)
        own = [word for flag in ("--keep", "--pheno", "--covar") for word in (flag, tmp_path / "traits")]
        names = "--pheno-name trait --covar-name age sex --covar-variance-standardize --glm hide-covar"
        out = plink2("--bfile", tmp_path / "holes", *own, *names.split(), *filters)
        return pd.read_csv(f"{out}.trait.glm.logistic.hybrid", sep="\t", index_col="ID")

    training = np.arange(len(ids)) % 5 > 0
    theirs = glm(training, "--mind", 0.1, "--geno", 0.05, "--maf", 0.05)
    rows = np.flatnonzero(training & calls.well_called().to_numpy())
    (leaders,) = associate(calls, [Sample(rows, y[rows], np.column_stack([age, sex])[rows], 0, True)])
    assert theirs["OBS_CT"].max() <= len(rows) < training.sum()
    assert set(variants["id"][np.isfinite(leaders.scores)]) == set(theirs.index)
    assert len(theirs) < len(variants) - 100
    ours = pd.Series(stats.chi2.sf(leaders.statistics, 1), variants["id"][leaders.variants])
    assert len(ours.index.intersection(theirs["P"].nsmallest(200).index)) >= 195

    # plink2 2.00a3.5 understates the error of some SNPs with missing calls, and agrees once it is given
    # only the people who have a call.
    differs = ((ours / theirs["P"][ours.index] - 1).abs() > 1e-3).to_numpy()
    assert differs.mean() < 0.4
    for name, variant in zip(ours.index[differs], leaders.variants[differs], strict=True):
        called = np.isin(np.arange(len(ids)), rows) & (codes[variant] >= 0)
        assert called.sum() < len(rows)
        assert ours[name] == pytest.approx(glm(called, "--snp", name)["P"][name], rel=1e-3)


def test_every_format_and_allele_order_gives_the_same_study(shared, fit, feature_folder, tmp_path):
    people = read_people(shared / "genotypes")
    codes, variants = read_all(shared / "genotypes/hapmap3.bed", people)
    ids = pd.read_csv(shared / "genotypes/hapmap3.psam", sep="\t")["IID"]
    for ending in ("pgen", "vcf.gz"):
        other_codes, other_variants = read_all(shared / f"genotypes/hapmap3.{ending}", people)
        np.testing.assert_array_equal(other_codes, codes)
        pd.testing.assert_frame_equal(other_variants, variants)
    half = np.random.default_rng(0).random(len(codes)) < 0.5
    codes, variants = swapped(codes, variants, half)
    parts = [
        write_bed(tmp_path / f"part{number}.bed", codes[rows], variants[rows], ids)
        for number, rows in enumerate([variants["chromosome"] > 9, variants["chromosome"] <= 9])
    ]
    two = people[people["population"].isin(["CEU", "TSI"])]
    folder = feature_folder(
        {"participant_id": two["iid"].to_numpy(), "diagnosis": two["population"].to_numpy()}
    )
    results = []
    for named in ([shared / "genotypes/hapmap3.vcf.gz"], parts):
        study = fit(folder, "--genotypes", *named, "--ancestry-components", 2)
        results.append([table(study, name) for name in ("predictions", "snps", "manhattan")])
    for one, other in zip(*results, strict=True):
        pd.testing.assert_frame_equal(one, other, rtol=1e-4, atol=1e-5)
    assert "766 samples of the genotypes are no participant" in (study / "report.html").read_text()


def test_a_phased_vcf_with_family_ids_reads_as_plink2_reads_it(shared, plink2):
    vcf = shared / "genotypes/1000g_phased.vcf.gz"
    people = people_named(["HG00100", "HG00097", "nobody"])
    ours = read_all(vcf, people)
    theirs = read_all(plink2("--vcf", vcf, "--id-delim", "_", "--make-pgen"), people)
    assert ours[0].shape[1] == 2
    np.testing.assert_array_equal(ours[0], theirs[0])
    pd.testing.assert_frame_equal(ours[1], theirs[1])


VCF = """\
##fileformat=VCFv4.2
##FORMAT=<ID=GT,Number=1,Type=String,Description="">
##FORMAT=<ID=DS,Number=1,Type=Float,Description="">
#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a_a b_b c_c
chr1 10 . A G . . . GT:DS 0|1:1 1/1:2 ./.:.
chr1 20 rs2 A G,T . . . GT 0/2 1/1 0/0
chr2 30 rs3 ct c . . . GT 0/0 ./1 1|0
chr2 40 rs4 C . . . . GT 0/0 0/0 0/0
chrX 50 rs5 A G . . . GT 1 0/1 0
chrUn_gl000220 60 rs6 A G . . . GT 0/0 0/1 0/0
""".replace(" ", "\t")


def test_a_vcf_gives_its_biallelic_autosomal_variants_and_reports_the_rest(tmp_path, plink2):
    (tmp_path / "calls.vcf").write_bytes(VCF.replace("\n", "\r\n").encode())
    (tmp_path / "plain.vcf").write_text(VCF)
    options = ["--allow-extra-chr", "--vcf-half-call", "missing", "--make-pgen", "vzs"]
    for path in (tmp_path / "calls.vcf", plink2("--vcf", tmp_path / "plain.vcf", *options)):
        codes, variants = read_all(path, people_named("abc"))
        assert codes.tolist() == [[1, 2, -9], [0, -9, 1], [0, 0, 0]]
        assert snps.snp_names(variants) == ["1:10:A:G", "rs3", "rs4"]
        assert variants["first"].tolist() == ["A", "CT", "C"]
        assert Genotypes([path], people_named("abc")).notes == [
            "2 variants not on an autosome are not used.",
            "1 variants with more than two alleles are not used.",
        ]


def test_haploid_and_triploid_calls_read_as_in_plink2(tmp_path, plink2):
    (tmp_path / "calls.vcf").write_text(
        VCF[: VCF.index("chr1")] + "1\t5\t.\tA\tG\t.\t.\t.\tGT\t1\t0/0/1\t0/1\n"
    )
    for path in (tmp_path / "calls.vcf", plink2("--vcf", tmp_path / "calls.vcf", "--make-pgen")):
        assert read_all(path, people_named("abc"))[0].tolist() == [[2, -9, 1]]


def test_comments_compressed_variants_and_unplaced_ones_are_taken_as_plink2_means_them(tmp_path, plink2):
    places = {"chromosome": 1, "id": list("wxyz"), "position": [-5, 0, 7, 8], "first": "A", "second": "G"}
    bed = write_bed(tmp_path / "calls.bed", np.arange(12).reshape(4, 3) % 3, pd.DataFrame(places), "abc")
    bed.with_suffix(".fam").write_text("# made by hand\n" + bed.with_suffix(".fam").read_text())
    packed = plink2("--bfile", bed.with_suffix(""), "--make-bed", "vzs")
    for path in (bed, packed.with_suffix(".bim.zst")):
        codes, variants = read_all(path, people_named("abc"))
        assert (variants["id"].tolist(), codes.tolist()) == (["y", "z"], [[0, 1, 2]] * 2)
    assert Genotypes([bed], people_named("abc")).notes == ["2 variants with no position are not used."]


def test_a_study_keeps_only_the_genotypes_of_its_last_run(tmp_path, feature_folder, fit):
    folder, path = feature_folder({"diagnosis": DIAGNOSIS}, scan=np.eye(N)[:, :2]), tmp_path / "calls.vcf"
    head = VCF[: VCF.index("a_a")] + "\t".join(IDS)
    for place in (5, 6):
        path.write_text(f"{head}\n1\t{place}\t.\tA\tG\t.\t.\t.\tGT" + "\t0/0\t0/1\t1/1" * 30 + "\n")
        work = fit(folder, "--genotypes", path, "--modalities", "snp", "--folds", 2) / "work"
    assert [len(list(work.glob(f"{kind}/*"))) for kind in ("genotypes", "snps")] == [1, 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.vcf", VCF[:-9].encode(), "truncated or damaged after chrX:50"),
        ("a.vcf.gz", gzip.compress(VCF.encode())[:-30], "truncated|damaged"),
        ("a.vcf", VCF.replace("GT:DS\t0|1:1\t1/1:2\t./.:.", "DS\t1\t2\t0").encode(), "no genotypes"),
        ("a.vcf", VCF.replace("0|1:1", "x|1:1").encode(), "damaged in its first variant"),
        ("a.vcf", VCF[: VCF.index("chr1")].encode(), "holds no variant"),
        ("a.vcf", b"participant_id\trs1\n", "not a VCF"),
    ],
    ids=["cut", "cut gzip", "dosages", "no number", "empty", "a table"],
)
def test_a_bad_vcf_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        Genotypes([tmp_path / name], people_named("abc"), tmp_path / "scratch")
    assert not list(tmp_path.glob("scratch/*"))


@pytest.mark.parametrize("ending", ["vcf.gz", "pgen"])
def test_a_real_file_that_lost_its_end_is_refused(shared, tmp_path, ending):
    for path in (shared / "genotypes").glob("hapmap3.*"):
        (tmp_path / path.name).write_bytes(path.read_bytes()[: -28 if path.name.endswith(ending) else None])
    with pytest.raises(DataError, match=r"truncated|damaged"):
        read_all(tmp_path / f"hapmap3.{ending}", read_people(shared / "genotypes"))


def lines(count):
    return lambda content: b"".join((content.splitlines(keepends=True) + [b"x x 0 0 0 -9\n"] * 9)[:count])


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        (
            ".bed",
            lambda content: content[:-100],
            "genes.bed is truncated. 90 samples and 1,500 variants take",
        ),
        (".bed", lambda content: b"", "genes.bed is truncated"),
        (".bed", lambda content: b"chr1\t10\t20\n", "not a PLINK bed file"),
        (
            ".fam",
            lines(80),
            "genes.fam has the wrong length: it lists 80 samples, but genes.bed holds 89 to 92",
        ),
        (".fam", lines(95), "genes.fam has the wrong length: it lists 95 samples"),
        (".fam", lines(89), "it lists 89 samples, but genes.bed holds more"),
        (".fam", lines(91), "it lists 91 samples, but genes.bed holds fewer"),
        (".bim", lines(1400), "genes.bim is not its own: it holds 1,500 variants"),
        (".bim", lambda content: b"hello\n", "genes.bim is damaged"),
        (".fam", lambda content: content.replace(b"\t0", b"\tNA0"), "is a participant: it has NA000, NA001"),
        (".fam", lambda content: content.replace(b"\t001", b"\t000"), "samples 1, 2 are all sub-000"),
    ],
)
def test_a_bad_file_set_stops_the_study_with_the_cause(bed, feature_folder, fit, ending, damage, message):
    path = bed.with_suffix(ending)
    path.write_bytes(damage(path.read_bytes()))
    assert message in fit(feature_folder({"diagnosis": DIAGNOSIS}), "--genotypes", bed, status=65)


def test_a_file_set_is_found_by_any_name_and_survives_an_editor(bed):
    expected = read_all(bed, people_named(IDS))
    for ending in (".bim", ".fam"):
        path = bed.with_suffix(ending)
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\t", b"  ").replace(b"\n", b"\r\n"))
    for named in (bed.with_suffix(""), bed.with_suffix(".fam")):
        np.testing.assert_array_equal(read_all(named, people_named(IDS))[0], expected[0])
    assert match_ids(bed, people_named([*IDS[1:], "x"])) == [
        "1 samples of the genotypes are no participant's: 000.",
        "1 participants have no genotypes: sub-x.",
    ]
    bed.with_suffix(".bim").unlink()
    with pytest.raises(NoInputError, match=r"without genes\.bim"):
        read_all(bed, people_named(IDS))


@pytest.mark.parametrize(
    ("samples", "people", "expected"),
    [
        (["sub-02", "sub-01"], people_named(["01", "02"]), [1, 0]),
        (["1", "01"], people_named(["01"]), [1]),
        (["002_S_0295", "011_S_0002"], people_named(["011S0002"]), [1]),
        (["7_S_1_7_S_1", "7_S_2_7_S_2"], people_named(["7S2"]), [1]),
        (["01", "02", "G7"], people_named(["01", "02"], genetic_id=["G7", None]), [2]),
        (["1", "1"], people_named(["01"], genetic_id=["f1_1"]), [1]),
    ],
)
def test_ids_are_matched_as_people_spell_them(samples, people, expected):
    samples = pd.DataFrame({"fid": [f"f{number}" for number in range(len(samples))], "iid": samples})
    assert match_samples(samples, sample_ids(people), "file").tolist() == expected


def test_random_labels_score_chance_in_every_fold_and_shuffle(feature_folder, fit, tmp_path):
    write_genotypes(tmp_path / "noise.bed", IDS, 20_000, 0)
    folder = feature_folder({"diagnosis": DIAGNOSIS, "site": list("AAB") * 30})
    study = fit(folder, "--genotypes", tmp_path / "noise.bed", "--permutations", 5, "--site", "site")
    aucs = [table(study, "scores")["auc"][0], table(study, "leave_site_out")["auc"][0]]
    assert max(aucs) < 0.66
    assert table(study, "permutations")["auc"].mean() == pytest.approx(0.5, abs=0.08)


def chosen_by_first_fold(folder, bed, work):
    settings = StudySettings("diagnosis", folds=3, inner_folds=2, genotypes=(bed,), ancestry_components=2)
    plan = Plan(make_design(folder, settings), settings, work)
    sets = plan.folds(0)[0].sets(plan.models[0])
    snps.choose_snps(plan, sets, 1)
    return sets, [ChosenSnps.load(own.snps.file(own.cohort, own.train, own.adjustment)).table for own in sets]


def test_held_out_genotypes_change_no_choice_and_inner_folds_make_their_own(bed, feature_folder, tmp_path):
    folder = feature_folder({"diagnosis": DIAGNOSIS, "age": np.arange(N) % 7})
    sets, before = chosen_by_first_fold(folder, bed, tmp_path / "work")
    assert len(set(before[0]["name"]) & set(before[1]["name"])) < 130
    codes, variants = read_all(bed, people_named(IDS))
    held_out = np.concatenate([sets[0].test, sets[1].test])
    codes[:, held_out] = 1 - Y[held_out]
    _, after = chosen_by_first_fold(folder, write_bed(bed, codes, variants, IDS), tmp_path / "work")
    pd.testing.assert_frame_equal(before[1], after[1])
    assert not before[0].equals(after[0])


def test_a_person_with_several_visits_counts_once(bed, feature_folder, tmp_path):
    visits = {"participant_id": np.repeat(IDS, 3), "session_id": list("abc") * N}
    folders = [
        feature_folder({"diagnosis": DIAGNOSIS}, "once"),
        feature_folder(visits | {"diagnosis": np.repeat(DIAGNOSIS, 3)}, "thrice"),
    ]
    once, thrice = (chosen_by_first_fold(folder, bed, tmp_path / "work")[1][0] for folder in folders)
    pd.testing.assert_frame_equal(once, thrice)


def test_the_planted_variant_heads_the_plot_and_is_tied_to_its_regions(feature_folder, fit, tmp_path):
    people, rng = draw_cohort(600, 0), np.random.default_rng(0)
    loss = np.array([person.atrophy()[1:] for person in people])
    volumes = pd.DataFrame(rng.normal(1, 0.35, loss.shape) - loss, columns=REGIONS)
    volumes.iloc[:30] = np.nan
    names, copies = [person.label for person in people], [person.risk_alleles for person in people]
    write_genotypes(tmp_path / "genes.bed", names[:-30], 20_000, 0, np.array(copies[:-30]))
    folder = feature_folder({"participant_id": names, "diagnosis": [0, 1] * 300}, t1_volume=volumes)
    study = fit(folder, "--genotypes", tmp_path / "genes.bed", "--models", "cdmf")

    assert (table(study, "scores")["n"] == 600).all()
    assert table(study, "patterns").set_index("modalities")["n"].to_dict() == {
        "snp + t1_volume": 540,
        "snp": 30,
        "t1_volume": 30,
    }
    assert table(study, "modalities")["features"].tolist() == [600, 113]
    assert table(study, "manhattan")["snp"][0] == RISK_VARIANT
    first = table(study, "snps").iloc[0]
    assert (first["snp"], first["effect_allele"], first["folds_chosen"]) == (RISK_VARIANT, "C", 1)
    regions = table(study, "snp_regions").head(4)
    assert (set(regions["feature"]), set(regions["snp"])) == (set(ATROPHIED), {RISK_VARIANT})
    page = (study / "report.html").read_text()
    assert all(
        text in page for text in ("Manhattan plot", "QQ plot", "SNPs and t1_volume on the brain", "Wald")
    )
    for name in re.findall(r"tables/\w+\.tsv", re.sub(r'src="[^"]*"', "", page)):
        assert (study / name).is_file()


def test_classes_that_differ_in_ancestry_are_called_out(shared, feature_folder, fit):
    people = read_people(shared / "genotypes").query("population in ('CEU', 'GIH')")
    folder = feature_folder(
        {"participant_id": people["iid"].to_numpy(), "diagnosis": people["population"].to_numpy()}
    )
    study = fit(folder, "--genotypes", shared / "genotypes/hapmap3.pgen")
    assert "Try --ancestry-components" in (study / "report.html").read_text()


def test_a_network_keeps_no_basis_of_its_training_genotypes():
    X = pd.DataFrame(np.random.default_rng(0).integers(2, size=(N, 600))).add_prefix("snp:")
    model = InformationBottleneck(n_members=2, max_epochs=2, input_noise=0.2).fit(X, Y)
    assert model.state_["bases"] == [None]


class TestNewCohort:
    @pytest.fixture
    def predict(self, bed, feature_folder, fit, brainbraid, tmp_path):
        scan = np.random.default_rng(0).normal(size=(N, 30)) + 0.3 * Y[:, None]
        folder = feature_folder({"diagnosis": DIAGNOSIS, "age": np.arange(N) % 7}, scan=scan)
        self.study = fit(
            folder, "--genotypes", bed, "--models", "auto", "--max-snps", 40, "--max-features", 9
        )
        self.codes, self.variants = read_all(bed, people_named(IDS))
        self.used = self.variants["id"].isin(table(self.study, "snps").query("in_saved_model")["snp"])

        def call(codes, variants, ids=IDS, status=0):
            options = ["--genotypes", write_bed(tmp_path / "new.bed", codes, variants, ids)] * len(ids[:1])
            found, said = brainbraid("predict", self.study, folder, tmp_path / "out", *options)
            assert found == status, said
            return said if status else table(tmp_path / "out", "predictions")

        return call

    def test_snps_are_matched_reported_or_refused(self, predict, tmp_path):
        codes, variants = self.codes, self.variants
        expected = predict(codes, variants)
        assert table(self.study, "scores")["auc"][0] > 0.85
        assert table(tmp_path / "out", "snps")["frequency_here"].to_numpy() == pytest.approx(
            table(tmp_path / "out", "snps")["frequency_in_study"].to_numpy(), abs=0.006
        )

        def flipped(variants, rows):
            other = variants[["first", "second"]].map(lambda allele: allele.translate(OTHER_STRAND))
            return variants.assign(**other.where(pd.Series(rows), variants[["first", "second"]], axis=0))

        odd = np.arange(len(codes)) % 2 == 1
        other_codes, other = swapped(codes, variants, odd)
        everything = flipped(other, np.ones(len(codes), bool)).assign(id=".")
        pd.testing.assert_frame_equal(predict(other_codes[::-1, ::-1], everything[::-1], IDS[::-1]), expected)
        alone = predict(codes[:, 5:6], variants, IDS[5:6])
        assert alone["p_AD"][5] == pytest.approx(expected["p_AD"][5])
        assert (alone["p_AD"] != expected["p_AD"]).sum() == N - 1

        ambiguous = variants["first"].str.translate(OTHER_STRAND) == variants["second"]
        gone = variants.index.isin(variants.index[self.used & ~ambiguous][:5])  # over a tenth of the 40
        mixed = predict(other_codes[~gone], flipped(other, np.arange(len(codes)) % 3 == 0)[~gone])
        status = table(tmp_path / "out", "snps")["status"].value_counts()
        assert (status["absent"], status["ambiguous, left out"]) == (5, (self.used & ambiguous).sum())
        assert "ambiguous, left out" in (tmp_path / "out/report.html").read_text()
        assert mixed["flags"].str.contains("snp partly imputed").all()
        kept = ~gone & ~ambiguous
        pd.testing.assert_frame_equal(mixed, predict(codes[kept], variants[kept]))

        moved = variants.assign(position=variants["position"] + 1234)
        assert "another genome build" in predict(codes, moved, status=65)
        assert "only 0 of the model's 40 SNPs" in predict(codes[~self.used], variants[~self.used], status=65)
        assert predict(codes, variants, [])["p_AD"].notna().all()

        saved = json.loads((self.study / "model/study.json").read_text())["genotypes"]["snps"]
        assert set(saved) == {"name", "chromosome", "position", "first", "second", "frequency"}
        for array in load_file(self.study / "model/auto/arrays.safetensors").values():
            assert N not in array.shape or not {40, 120, 150} & set(array.shape)


def test_the_genotypes_that_group_recorded_are_used_unless_left_out(bed, feature_folder):
    folder = feature_folder({"diagnosis": DIAGNOSIS}, scan=np.eye(N)[:, :3])
    stamp = {"format": "features", "format_version": 1, "brainbraid": "0.1.0"}
    (folder / "features.json").write_text(json.dumps(stamp | {"genotypes": [str(bed)]}))
    for modalities, expected in [((), ["scan", "snp"]), (("scan",), ["scan"]), (("snp",), ["snp"])]:
        design = make_design(folder, StudySettings("diagnosis", modalities=modalities))
        assert design.present.columns.tolist() == expected
