"""Imports the default config of every model type that transformers knows, and counts the outcomes.

python benchmarks/model_types.py
"""

import os
import warnings
from collections import Counter
from unittest.mock import patch

os.environ["HF_HUB_OFFLINE"] = "1"  # before transformers reads it

import transformers

from gemmsmith import InvalidInput
from gemmsmith.models.rows import Options
from gemmsmith.models.sources import builder, builder_process
from gemmsmith.service.imports.files import read_file

CAUSES = ("no linear layers", "only a part", "needs the package", "nothing is downloaded", "cannot build")


def default_config(model_type: str) -> str:
    try:
        return str(transformers.CONFIG_MAPPING[model_type]().to_json_string(use_diff=False))
    except Exception:  # it has none, as when it only pairs two other models
        return f'{{"model_type": "{model_type}"}}'


def outcome(model_type: str) -> tuple[str, str]:
    """Anything but an import or a message ends the run."""
    try:
        imported = read_file(default_config(model_type).encode(), Options({"m": "16"}))
    except InvalidInput as error:
        return f"message: {next((cause for cause in CAUSES if cause in error.problem), 'other')}", error.problem
    missing = [*(row.reason for row in imported.left_out), *(note for note in imported.notes if "are missing" in note)]
    names = " ".join(spec.name for spec in imported.specs)
    return "imported, naming what is missing" if missing else "imported", "; ".join([names, *missing])


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts: Counter[str] = Counter()
    with patch.object(builder_process, "run", builder.describe):  # in this process, which saves a start-up for each
        for model_type in sorted(transformers.CONFIG_MAPPING):
            kind, detail = outcome(model_type)
            counts[kind] += 1
            print(model_type, kind, detail, sep="\t", flush=True)
    print(f"\ntransformers {transformers.__version__}: {counts.total()} model types")
    for kind, count in sorted(counts.items()):
        print(f"{count:5} {kind}")


if __name__ == "__main__":
    main()
