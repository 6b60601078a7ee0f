# Stands in for config.yaml under `config=FILE`. No group has a default, as it would override the file.
defaults:
  - base
  - file: ???
  - model: null
  - quant: null
  - target: null
  - experiment: null
  - sweep: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
