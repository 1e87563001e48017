"""The command line's grammar and help."""

import argparse
import ast
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import fastlt

MODELS = (
    *("SVC", "NuSVC", "SVCCV", "LinearSVC", "MLPClassifier", "StochasticMLPClassifier"),
    *("SVR", "NuSVR", "LinearSVR", "KernelRidge", "KernelRidgeCV", "MLPRegressor", "OneClassSVM"),
)
SCALERS = {"standard": "StandardScaler", "minmax": "MinMaxScaler", "maxabs": "MaxAbsScaler"}
METHODS = {
    "holdout": "Holdout",
    "compression": "Compression",
    "pac-bayes": "PacBayes",
    "margin": "Margin",
    "stability": "Stability",
}
_GRIDS = ("Cs", "gammas", "alphas")  # sequences, even of one value
_DATA = "LIBSVM text (also .gz, .bz2 or .xz), or an .npz of X and y, or of X_train, y_train, X_test and y_test"
_EXAMPLES = """examples:
  fastlt train train.txt C=10 gamma=0.5 --scale standard -o model.npz
  fastlt train data.npz -m MLPClassifier hidden_layer_sizes=256,64 -o model.npz
  fastlt predict model.npz test.txt -o predictions.txt
  fastlt certify train.txt C=10 --scale standard --delta 0.01 -o certified.npz
  fastlt certify fresh.txt --fitted model.npz
  fastlt info model.npz"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fastlt: error: {message} (see {self.prog} --help)\n")


def _setting(text: str) -> tuple[str, Any]:
    name, is_set, value = text.partition("=")
    if not is_set or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    parsed = _value(value)
    return name, (parsed,) if name in _GRIDS and not isinstance(parsed, tuple | list) else parsed


def _value(text: str) -> Any:
    """A Python literal, or else a word, or several of those with commas between."""
    words = {"true": True, "false": False, "none": None, "inf": float("inf")}
    if text.lower() in words:
        return words[text.lower()]
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    return tuple(map(_value, text.split(","))) if "," in text else text


def _model_name(text: str) -> str:
    return next((name for name in MODELS if name.lower() == text.lower().replace("-", "")), text)


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=_DATA)
    add("settings", metavar="NAME=VALUE", nargs="*", type=_setting, help="the model's parameters, as in Python")
    add(
        "-m",
        "--model",
        type=_model_name,
        choices=MODELS,
        metavar="NAME",
        help=f"{' (default), '.join(MODELS[:2])}, {', '.join(MODELS[2:])}",
    )
    add("-o", "--output", metavar="FILE", help="save the result here")
    add("--scale", choices=SCALERS, help="scale the features, and store that with the model; maxabs keeps rows sparse")
    add("--test", metavar="DATA", help="report the score on these rows (default: DATA's X_test, if it has one)")
    add(
        "--features", type=int, metavar="N", help="the number of features in LIBSVM text (default: up to the top index)"
    )
    add("--seed", type=int, default=0, help="seeds everything random (default: 0)")


def _add_columns(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--index-base", type=int, choices=(0, 1), help="the first index in LIBSVM text; training sees it, and stores it"
    )
    add("--drop-unseen-features", action="store_true", help="ignore indices in LIBSVM text that the model lacks")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    raw = argparse.RawDescriptionHelpFormatter
    top = _Parser("fastlt", description=fastlt.__doc__, epilog=_EXAMPLES, formatter_class=raw)
    top.add_argument("--version", action="version", version=f"fastlt {fastlt.__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        examples = "\n".join(line for line in _EXAMPLES.splitlines() if f"fastlt {name}" in line or line[0] != " ")
        return commands.add_parser(
            name, help=summary, description=summary, epilog=examples, formatter_class=raw, allow_abbrev=False
        )

    train = command("train", "fit a model to a data file")
    _add_training(train)

    predict = command("predict", "apply a saved model to a data file")
    add = predict.add_argument
    add("saved", metavar="MODEL", help="a saved model or certificate")
    add("data", metavar="DATA", help=_DATA)
    add("-o", "--output", metavar="FILE", help="write the predictions here, one row a line (default: standard output)")
    add(
        "--values",
        choices=("predictions", "scores", "probabilities"),
        default="predictions",
        help="what to write; scores are the decision function",
    )

    certify = command("certify", "fit a model, and prove a bound on its error on new data")
    _add_training(certify)
    add = certify.add_argument
    add("--method", choices=("auto", *METHODS), default="auto", help="the kind of bound (default: auto, a hold-out)")
    add(
        "--option",
        metavar="NAME=VALUE",
        type=_setting,
        action="append",
        default=[],
        help="of the method, such as fraction=0.3, or loss_max=4 for a regressor; may be repeated",
    )
    add("--delta", type=float, default=0.05, help="the probability that the bound is wrong (default: 0.05)")
    add("--fitted", metavar="MODEL", help="certify this saved model as it is; it must never have seen DATA")

    info = command("info", "describe this machine as fastlt sees it, or a saved file")
    info.add_argument("saved", metavar="MODEL", nargs="?", help="a saved model or certificate")
    for parser in (train, predict, certify):
        _add_columns(parser)
    for parser in commands.choices.values():
        parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    return top, dict(commands.choices)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    top, commands = _parsers()
    if argv and argv[0] in commands:  # a subparser alone can take settings on both sides of an option
        return commands[argv[0]].parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    return top.parse_args(argv or ["--help"])
