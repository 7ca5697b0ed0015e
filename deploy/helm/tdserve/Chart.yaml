apiVersion: v2
name: tdserve
description: Named TensorDicts in GPU memory, with one server for each GPU
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0" # For gRPC probes.
