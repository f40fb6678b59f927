# python train.py fit --config your.yaml --config configs/local.yaml
# Give this file last: "callbacks+" adds to the callbacks that are configured before it.
# The folder must outlive the machine, and every node must see it.
trainer:
  callbacks+:
    - class_path: lightning_preempt.PreemptCheckpoint
      init_args:
        dirpath: preempt-checkpoints
        auto_resume: true
