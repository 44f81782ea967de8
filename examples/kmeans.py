"""K-means over points that are spread across the ranks, which goes on when a rank dies.

    mpirun --enable-recovery -np 4 python kmeans.py

With --kill RANK, that rank kills itself halfway.
"""

import argparse
import os
import signal

import numpy as np
import numpy.typing as npt
import tutti

Floats = npt.NDArray[np.float64]
STEPS = 10


def load_points(comm: tutti.Communicator) -> Floats:
    """This rank's share of three clouds."""
    clouds = np.random.default_rng(0).normal([[0, 0], [6, 1], [2, 7]], size=(2000, 3, 2))
    return clouds.reshape(-1, 2)[comm.rank :: comm.size]


def improve(comm: tutti.Communicator, points: Floats, centres: Floats) -> Floats:
    nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
    members = np.eye(len(centres))[nearest]
    sums, counts = members.T @ points, members.sum(axis=0)
    comm.allreduce_batch([sums, counts])
    return np.asarray(sums / counts[:, None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kill", type=int, metavar="RANK")
    victim = parser.parse_args().kill

    comm = tutti.Communicator.from_environment()
    is_victim = comm.rank == victim
    step, centres = np.array(0), np.array([[1.0, 1.0], [2.0, 1.0], [1.0, 2.0]])
    while True:
        try:
            # After a failure, some ranks may be a step ahead. All go on from rank 0's state.
            comm.broadcast(step, root=0)
            comm.broadcast(centres, root=0)
            points = load_points(comm)
            while step < STEPS:
                if is_victim and step == STEPS // 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                centres = improve(comm, points, centres)
                step += 1
            break
        except tutti.Error as error:
            if error.code != "peer_lost":
                raise
            comm = comm.shrink()
    if comm.rank == 0:
        print(f"{comm.size} ranks found", centres.round(3).tolist())


if __name__ == "__main__":
    main()
