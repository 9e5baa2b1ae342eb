"""What the server of `tests.support.forks` does before it forks. Import it nowhere else."""

import os

from baton.launch.forking import preload
from cluster_api.exits import end_with_parent

end_with_parent()
os.environ["OMP_NUM_THREADS"] = "1"
preload()
