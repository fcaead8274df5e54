#!/bin/bash
#SBATCH --nodes=3 --requeue --open-mode=append
# Add your site's GPUs, such as --gpus-per-node=8. A script that saves on SIGTERM can outlast the time limit:
#   sbatch train.sbatch --stop-before 5m --requeue 10 train.py --checkpoint model.pt

# With exec, the script's signals reach gpulaunch.
exec gpulaunch --nodes 3 "$@"
