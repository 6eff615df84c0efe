import errno
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from brainbraid.pipeline.errors import BrainbraidError, explain
from brainbraid.pipeline.parsing import parse
from brainbraid.pipeline.preflight import read_labels

ROOT = Path(__file__).parents[2]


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


def test_commas_may_stand_between_names():
    options = parse(
        ["a,b", "out", "group", "--trackers=pico,hough", "--models", "ridge,", "late", "--site", "x,y"]
    )
    assert (options.trackers, options.models) == (["pico", "hough"], ["ridge", "late"])
    assert (options.bids.name, options.site) == ("a,b", "x,y")


def test_labels_come_with_a_prefix_with_commas_or_in_a_file(tmp_path):
    (tmp_path / "sub-a,b").mkdir()
    (tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbf04\r\nsub-05\r\n\r\n")
    words = ["sub-01,02,", "01", "a,b", str(tmp_path / "ids.txt")]
    assert read_labels(tmp_path, words) == ["01", "02", "a,b", "04", "05"]


def documented_commands():
    """Each line of a code block that calls brainbraid, and each `brainbraid ...` in the text."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        for number, part in enumerate(page.read_text().replace("\\\n", " ").split("```")):
            in_block = r"^(?:\$ |(?:docker|apptainer) .* )?(?:\.venv/bin/)?brainbraid (.*)"
            pattern = in_block if number % 2 else r"`brainbraid ([^`]*)`"
            for line in re.findall(pattern, part, re.MULTILINE):
                words = shlex.split(re.split(r" [|>&]", line)[0], comments=True)
                mention = len(words) < 2 or (not number % 2 and words[1].startswith("--"))
                if not mention and not {"--help", "--config", "..."} & set(words):
                    yield page.name, words


def test_every_documented_command_parses():
    commands, wrong = list(documented_commands()), []
    for page, words in commands:
        try:
            parse(words)
        except BrainbraidError as error:
            wrong.append(f"{page}: {shlex.join(words)}: {error}")
    assert wrong == []
    assert {"README.md", "commands.md", "cluster.md"} <= {page for page, _ in commands}


def test_the_documented_config_file_parses(tmp_path):
    config = tmp_path / "study.toml"
    config.write_text((ROOT / "docs" / "commands.md").read_text().split("```toml")[1].split("```")[0])
    assert parse(["fit", "a", "b", "--config", str(config)]).target == "diagnosis"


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
        ("{t}/my bids {t}/out participant", 64, "A path with spaces needs quotes."),
        ("{t}/bids {t}/out participants", 17, "Did you mean participant?"),
        ("{t}/bids {t}/bids/out participant", 64, "lies in the input"),
        ("{t}/bids {t}/file/out participant", 73, "Not a directory"),
        ("{t}/bids {t}/out group", 66, "participant` first"),
        ("fit {t}/empty {t}/out", 64, "--target"),
        ("fit {t}/empty {t}/out --target dx --models magic", 64, "no model 'magic'"),
        ("predict {t}/empty {t}/empty {t}/out", 66, "no saved model"),
        ("simulate {t}/bids", 73, "bids"),
        ("chekc {t}/bids", 64, "Did you mean check?"),
        ("participant {t}/bids {t}/out", 64, "the level third"),
        ("{t}/bids {t}/out --participant-label 1 participant", 64, "Put the options last"),
        ("{t}/bids {t}/out participant --tracker pico", 64, "Did you mean --trackers?"),
        ("{t}/bids {t}/out participant --trackers pcio", 64, "Did you mean pico?"),
        ("{t}/bids {t}/out participant --partition short", 64, "It is for submit."),
        ("{t}/bids {t}/out participant --target dx", 64, "no such column"),
        ("submit {t}/bids {t}/out participant", 64, "no level"),
        ("fit {t}/empty", 64, "Usage: brainbraid fit FEATURES STUDY"),
        ("fit {t}/bids {t}/out --target dx", 66, "holds scans"),
        ("{t}/bids/sub-1 {t}/out participant", 16, "bids and --participant-label 1"),
        ("check {t}", 16, "there is one at"),
    ],
)
def test_a_mistake_gets_its_exit_status_and_a_message(tmp_path, brainbraid, words, status, message):
    (tmp_path / "bids" / "sub-1").mkdir(parents=True)
    (tmp_path / "bids" / "dataset_description.json").write_text("{}")
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    found, said = brainbraid(*words.format(t=tmp_path).split())
    assert (found, message in said) == (status, True), said
    assert status == 18 or not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("number", "status"), [(errno.EACCES, 73), (errno.ENOSPC, 73), (errno.ENOENT, 66), (errno.EIO, 74)]
)
def test_a_fault_of_the_system_names_the_folder_and_not_our_draft(number, status):
    fault = explain(OSError(number, "Refused", "out/.status.tsv.0123abcd.part"))
    assert (fault.exit_status, str(fault).startswith("out: Refused.")) == (status, True)
