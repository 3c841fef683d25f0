# For `finetune` on masks. A size's own `finetune` section and the user's settings win over these.
batch_size: 8
weight_decay: 0.3
warmup: 0.1
