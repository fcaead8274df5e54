#!/bin/bash
#SBATCH --nodes=3
# Add your site's GPUs, such as --gpus-per-node=8. Five minutes before the time limit, the workers get SIGUSR1.
# That kills a script without a handler for it: then take out the next line.
#SBATCH --signal=B:USR1@300

# With exec, the script's signals reach gpulaunch.
exec gpulaunch --nodes 3 "$@"
