# python train.py fit --config your.yaml --config configs/s3.yaml
# Give this file last: "callbacks+" adds to the callbacks that are configured before it.
# Keep credentials in the environment (AWS_...): LightningCLI copies its config to the logs.
trainer:
  callbacks+:
    - class_path: lightning_preempt.PreemptCheckpoint
      init_args:
        dirpath: s3://my-bucket/runs
        auto_resume: true
