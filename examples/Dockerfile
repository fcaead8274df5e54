# Adds gpulaunch to a PyTorch image. Put the binary and your script beside this file.
#   docker run --gpus all IMAGE train.py        (or: python train.py)
ARG BASE=pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
FROM ${BASE}

COPY gpulaunch /usr/local/bin/
WORKDIR /workspace
COPY train.py .
# Install your other packages above this line: it fails the build if they do not fit the image's torch.
RUN ["gpulaunch", "doctor", "--strict"]

ENTRYPOINT ["gpulaunch"]
CMD ["train.py"]
