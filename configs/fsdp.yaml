# python train.py fit --config your.yaml --config configs/fsdp.yaml
# Give this file last: "callbacks+" adds to the callbacks that are configured before it.
# Each rank stores its own shards, so the folder must be one that every node sees. Or give a bucket's URL.
trainer:
  precision: bf16-mixed
  strategy:
    class_path: lightning.pytorch.strategies.FSDPStrategy
    init_args:
      sharding_strategy: FULL_SHARD
  callbacks+:
    - class_path: lightning_preempt.PreemptCheckpoint
      init_args:
        dirpath: preempt-checkpoints
