"""Training under the DeepSpeed launcher.

In the run's process, launcher.py hands a job (job.py) to each node (node.py), which starts a worker
(worker.py) for each rank. There, trainer.py takes each step's rows from batching.py, and their loss
from model/paths.py. What comes back is in stats.py.
"""
