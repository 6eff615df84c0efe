import subprocess
import sys

import pytest

from brainbraid.pipeline.options import parse


def test_help_imports_no_numerical_library():
    code = (
        "import sys; from brainbraid.pipeline.cli import main\n"
        "try: main(['run', '--help'])\n"
        "except SystemExit: print('heavy:', sorted({'numpy', 'torch', 'nipype'} & set(sys.modules)))"
    )
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--participant-label" in said
    assert said.endswith("heavy: []\n")


def test_the_bids_app_call_and_its_older_spelling():
    options = parse(["my_bids", "out", "participant", "--participant_label", "a_1", "2", "--mem=8000"])
    assert (options.command, options.participant_label, options.mem) == ("run", ["a_1", "2"], 8000 / 1024)


def test_the_command_line_goes_before_the_config_file(tmp_path):
    config = tmp_path / "study.toml"
    config.write_text('target = "dx"\nfolds = 10\nmodels = ["late", "lasso"]\ncombat = true\nrandom_seed = 3')
    options = parse(["fit", "a", "b", "--folds", "3", "--config", str(config)])
    assert (options.target, options.folds, options.models) == ("dx", 3, ["late", "lasso"])
    assert (options.combat, options.random_seed) == (True, 3)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("{t}/none {t}/out participant", 66, "none"),
        ("{t}/empty {t}/out participant", 16, "empty"),
        ("{t}/bids {t}/out participant --participant-label 9", 18, "no participant 9"),
        ("{t}/bids {t}/out participant --nprocs 1", 18, "No T1w, DWI or PET scan"),
        ("{t}/bids {t}/out participant --seeds 0", 64, "seeds must be"),
        ("{t}/bids {t}/out participants", 64, "invalid choice"),
        ("{t}/bids {t}/bids/out participant", 64, "lies in the input"),
        ("{t}/bids {t}/file/out participant", 73, "Not a directory"),
        ("{t}/bids {t}/out group", 66, "participant` first"),
        ("fit {t}/empty {t}/out", 64, "--target"),
        ("fit {t}/empty {t}/out --target dx --models magic", 64, "no model 'magic'"),
        ("predict {t}/empty {t}/empty {t}/out", 66, "no saved model"),
        ("simulate {t}/bids", 73, "bids"),
    ],
)
def test_a_mistake_gets_its_exit_status_and_a_message(tmp_path, brainbraid, words, status, message):
    (tmp_path / "bids" / "sub-1").mkdir(parents=True)
    (tmp_path / "bids" / "dataset_description.json").write_text("{}")
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    found, said = brainbraid(*words.format(t=tmp_path).split())
    assert (found, message in said) == (status, True), said
