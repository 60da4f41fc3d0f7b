"""Founders whose genomes come from another run."""

from pathlib import Path

import numpy as np

from slm_lab.env.ecology.rules import Rules
from slm_lab.spec.errors import SpecError
from slm_lab.storage.saved_run import SavedRun, session_path


def read_founders(source: str, rules: Rules) -> np.ndarray:
    """The last genomes of a `genomes.csv`, or of a run's best session. Where there are too few, they repeat."""
    import pandas as pd  # a world with no founders starts sooner without it

    file = Path(source).expanduser()
    if file.is_dir():
        entry = SavedRun(file).best_session()
        file = session_path(file, entry["trial"], entry["session"]) / "genomes.csv"
    try:
        table = pd.read_csv(file).filter(regex=r"^gene_\d+$")
        genomes = table.tail(rules.num_agents).to_numpy(float)
    except (OSError, ValueError) as error:
        raise SpecError(f"{file} cannot be read as a table of genomes: {error}") from None
    if genomes.shape[1] != rules.genes:
        keys = "reward_inputs, sight_len, n_layers and hidden_dim"
        raise SpecError(f"{file} has {genomes.shape[1]} genes, and this world {rules.genes}. Use that run's {keys}.")
    if not len(genomes) or not np.isfinite(genomes).all():
        raise SpecError(f"{file} needs a row for each genome, with a number for each gene")
    return np.resize(genomes, (rules.num_agents, rules.genes))
