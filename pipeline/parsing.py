"""Reading a command line and its config file, and saying what a wrong one should have been."""

import argparse
import tomllib
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from brainbraid.pipeline.errors import NoInputError, UsageError, did_you_mean
from brainbraid.pipeline.options import COMMANDS, LEVELS, command_arguments

_EXAMPLES = """the usual path (`run` is the default command):
  brainbraid check BIDS
  brainbraid BIDS OUT participant
  brainbraid BIDS OUT group --target diagnosis

both levels on Slurm:
  brainbraid submit BIDS OUT --target diagnosis

a second cohort, scored with the first one's model:
  brainbraid BIDS2 OUT2 participant --like OUT/study
  brainbraid BIDS2 OUT2 group
  brainbraid predict OUT/study OUT2/features PREDICTIONS

`brainbraid COMMAND --help` lists a command's options."""

_TAKE_OPTIONS = ("--sbatch", "--study-sbatch")
_TAKE_NAMES = ("--trackers", "--models", "--modalities", "--confounds", "--session-id", "--session-label")
_HELP = ("help", "-h", "--help")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *given: Any, **named: Any) -> None:
        from importlib.metadata import version

        print(f"brainbraid {version('brainbraid')}")
        parser.exit()


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. Options that were not given are absent, so the settings' defaults hold."""
    words = list(arguments)
    if not words or words[0] in _HELP:
        words = [*(word for word in words[1:2] if word in COMMANDS), "--help"]
    elif words[0] not in (*COMMANDS, "-v", "--version"):
        if (
            not Path(words[0]).exists()
            and not set(LEVELS) & set(words)
            and (meant := did_you_mean(words[0], COMMANDS))
        ):
            raise UsageError(f"There is no command or folder {words[0]!r}.{meant}")
        words.insert(0, "run")
    options = _parse(words)
    if "config" in options:
        configured = _parse([*words, *_read_config(options.config)], f"In {options.config}: ")
        options = argparse.Namespace(**vars(configured) | vars(options))
    return options


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="brainbraid",
        description="From a BIDS directory to an honestly cross-validated multimodal prediction.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "-v", "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_options, summary) in COMMANDS.items():
        command = commands.add_parser(
            name,
            usage=_usage(name),
            help=summary,
            description=summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        add_options(command)
        command.add_argument("--quiet", action="store_true", help="show only warnings and errors")
    return parser


def _parse(words: Sequence[str], where: str = "") -> argparse.Namespace:
    command, words = words[0], _as_argparse_wants(words)
    try:
        _require_level_in_place(words)
        options, unknown = build_parser().parse_known_args(words)
        if unknown:
            raise UsageError(_about_unknown(command, unknown[0].partition("=")[0]))
    except UsageError as error:
        message = str(error)
        if "arguments are required" in message and any(word.startswith("--") for word in words[:-1]):
            message += ". Put the options last: one that takes a list takes every word after it."
        usage = f"Usage: {_usage(command)}\nSee `brainbraid {command} --help`."
        raise UsageError(f"{where}{message}\n{usage}") from None
    return options


def _as_argparse_wants(words: Sequence[str]) -> list[str]:
    """Allow underscores in an option's name, commas between names, and an option as the value of another."""
    plain: list[str] = []
    option = ""
    for word in words:
        if plain and plain[-1] in _TAKE_OPTIONS:
            plain[-1] += f"={word}"
        elif word.startswith("--"):
            name, equals, value = word.partition("=")
            option = name.replace("_", "-")
            several = option in _TAKE_NAMES and "," in value
            plain += [option, *_names(value)] if several else [option + equals + value]
        else:
            plain += _names(word) if option in _TAKE_NAMES else [word]
    return plain


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _require_level_in_place(words: Sequence[str]) -> None:
    if words[0] != "run":
        return
    if set(LEVELS) & set(words[1:3]) and not set(LEVELS) & set(words[3:]):
        raise UsageError("BIDS and OUT come first, and the level third.")
    paths = list(takewhile(lambda word: not word.startswith("-"), words[1:]))
    if len(paths) > 3 and paths[-1] in LEVELS and paths[2] not in LEVELS:
        raise UsageError(f"{len(paths) - 1} paths stand before the level. A path with spaces needs quotes.")


def _about_unknown(command: str, word: str) -> str:
    if command == "submit" and word in LEVELS:
        return "submit takes no level: it sends both."
    if not word.startswith("-"):
        return f"{word!r} is one argument too many. A path with spaces needs quotes."
    flags = {
        name: [flag for own in command_arguments(name) for flag in own.option_strings] for name in COMMANDS
    }
    others = " and ".join(name for name in COMMANDS if word in flags[name])
    if f"{word}s" in flags[command] or word[:-1] in flags[command]:  # --model for --models
        others = ""
    meant = f" It is for {others}." if others else did_you_mean(word, flags[command])
    return f"{command} has no option {word}.{meant}"


def _usage(command: str) -> str:
    names = [str(own.metavar) for own in command_arguments(command) if not own.option_strings]
    return " ".join(["brainbraid", "[run]" if command == "run" else command, *names, "[options]"])


def _read_config(path: Path) -> list[str]:
    """Turn a TOML file into command-line words, so that one parser checks both."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise NoInputError(f"{path} does not exist.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    words: list[str] = []
    for name, value in content.items():
        if (flag := "--" + name.replace("_", "-")) in _TAKE_OPTIONS:
            words += [f"{flag}={option}" for option in (value if isinstance(value, list) else [value])]
        elif value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [flag, *map(str, values)]
    return words
