channels:
- conda-forge
dependencies:
- python=3.11.7
- pip<=26.3.1
- pip:
  - bronx-gnn==0.5.0
  - torch==2.13.0
  - numba==0.68.1
  - numpy==2.4.6
  - pandas==3.1.2
  - pyarrow==26.0.1
  - pyro-ppl==1.9.2
  - mlflow==3.18.2
name: mlflow-env
