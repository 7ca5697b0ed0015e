# What `./run test-deploy` installs in build/deploy.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - docker-compose=5
  - etcd=3.4
  - kubernetes-client=1.34
  - kubernetes-helm=4
  - kubernetes-server=1.34
  - prometheus=2
