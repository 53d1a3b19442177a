"""study=simulation: a bandit on Gaussian arms."""

from vfl_repro.analysis.statistics import thinning
from vfl_repro.bandits import Arms, Bandit
from vfl_repro.bandits.simulation import GaussianArms, simulate
from vfl_repro.errors import UserError, require_int
from vfl_repro.records.record import Record
from vfl_repro.studies.job import Job

# wandb takes longer over a row than the simulation does.
MAX_LOGGED_ROUNDS = 1000


def run(job: Job) -> Record:
    config = job.config
    if (config["clients"] is None) != (config["corrupt"] is None):
        raise UserError("Give clients and corrupt together, or only arms.")
    if config["clients"] is None:
        arms = Arms(require_int("arms", config["arms"], 1), 1)
        shuffle_seed = None
    else:
        clients = require_int("clients", config["clients"], 1, 1000)
        arms = Arms(clients, require_int("corrupt", config["corrupt"], 1, clients))
        shuffle_seed = require_int("means_seed", config["means_seed"])
    problem = GaussianArms(
        arms, config["levels"], config["best_mean"], config["variance"], shuffle_seed
    )
    rounds = simulate(job.build("bandit", Bandit), problem, config["rounds"], config["seed"])

    for row in rounds.iloc[thinning(len(rounds), MAX_LOGGED_ROUNDS)].to_dict("records"):
        job.tracker.log(row)
    last_tenth = rounds.tail(max(1, len(rounds) // 10))
    metrics = {
        "regret": rounds["regret"].iloc[-1],
        "final_mean": problem.means[last_tenth["arm"]].mean(),
        "best_mean": problem.means.max(),
        "arms": arms.count,
    }
    return Record("simulation", metrics, rounds)
