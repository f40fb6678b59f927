# python train.py fit --config your.yaml --config configs/gcs.yaml
# Give this file last: "callbacks+" adds to the callbacks that are configured before it.
# Keep credentials in the environment (GOOGLE_APPLICATION_CREDENTIALS): LightningCLI copies its config to the logs.
trainer:
  callbacks+:
    - class_path: lightning_preempt.PreemptCheckpoint
      init_args:
        dirpath: gs://my-bucket/runs
        auto_resume: true
