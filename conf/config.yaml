# Later entries override earlier ones, and values typed on the command line override them all.
defaults:
  - base
  - model: demo
  - quant: solve
  - target: ax650
  - experiment: null
  - sweep: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
