# What config.yaml and from_file.yaml share. Every default comes from the schema, `build_config`.
defaults:
  - build_config
  - _self_

output_dir: outputs/${now:%Y-%m-%d_%H-%M-%S}

hydra:
  output_subdir: null  # build_context.json holds the resolved config
  job:
    chdir: false
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}
