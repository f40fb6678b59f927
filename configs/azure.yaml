# python train.py fit --config your.yaml --config configs/azure.yaml
# Give this file last: "callbacks+" adds to the callbacks that are configured before it.
# Keep credentials in the environment (AZURE_STORAGE_...): LightningCLI copies its config to the logs.
trainer:
  callbacks+:
    - class_path: lightning_preempt.PreemptCheckpoint
      init_args:
        dirpath: az://checkpoints/runs
        auto_resume: true
